from tests.released import RELEASES

collect_ignore = [release.name for release in RELEASES]  # test_lessons.py runs their notebooks.
