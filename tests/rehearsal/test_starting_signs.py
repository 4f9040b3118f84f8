import pytest

from ddplab._launcher.worker.self_launch import is_a_launch


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("torchrun --nproc-per-node=2 other.py", True),
        ("/env/bin/python3 -u -m torch.distributed.run other.py", True),
        ("python /job/train.py 1", True),
        ("python prepare.py /job/train.py", False),
        ("cp /job/train.py backup", False),
        ("pgrep torchrun", False),
        ("", False),
    ],
)
def test_only_a_launcher_or_the_script_itself_counts_as_a_launch(command, expected):
    assert is_a_launch(command.split(), "/job/train.py") == expected
