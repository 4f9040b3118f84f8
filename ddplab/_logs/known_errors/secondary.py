"""Errors that a rank gets because of another rank, or because of the network between them."""

from functools import partial

from ddplab._logs.known_errors.entry import ONLY_LOGS, KnownError

_entry = partial(KnownError, holds_in=ONLY_LOGS)
_NO_ID = (
    r"\[\d+\] is setting up NCCL communicator and retr(?:ie|ei)ving ncclUniqueId from \[0\]"
    r"(?= via[^\n]{{0,200}}? got (?:error|exception): {})"
)
_STORE_TIMEOUT = "(?:[Ww]ait timeout|Socket Timeout|Timeout waiting)"
_STORE_LOST = "(?:Connection (?:reset|closed)|Broken pipe|[Ff]ailed to (?:recv|send))"
_OTHERS = "look for the first error in the other ranks' output, on all nodes."
_ADDRESS = (
    "check that every node has the same MASTER_ADDR and MASTER_PORT (or --rdzv-endpoint), that "
    "it can reach them, and that the first node's process is still running."
)

WATCHDOG = _entry(
    (r"[Cc]aught collective operation timeout(?:: WorkNCCL\([^\n]{0,160}?Timeout\(ms\)=\d+\))?",),
    "A collective did not complete in time. The rank that says so waited, and need not be the "
    "one at fault.",
    "give ddplab the whole log of all nodes, so that it can compare the ranks.",
    "10",
    role="timeout",
)
NONSENSE = _entry(
    (r"Tried to allocate (?:more than 1EB memory|\d{6,20}\.\d+ GiB)",),
    "This is no ordinary lack of memory: the size is wrong. Object collectives such as "
    "all_gather_object first exchange sizes, and get nonsense if that exchange meets another "
    "call or is aborted. Elsewhere, a shape was computed wrongly.",
    "if the line communicates, look for a collective that only some ranks made before it, or for "
    "an earlier timeout. TORCH_DISTRIBUTED_DEBUG=DETAIL compares the calls.",
    "10",
    role="nonsense",
)
UNREADABLE_OBJECT = _entry(
    (),  # This has no pattern. `errors.py` recognises the error by the function that raised it.
    "An object collective received bytes that make no sense. That happens when it meets "
    "another call, is aborted after a timeout, or runs on the wrong GPU.",
    "look for a collective that only some ranks made before this line, and call "
    "`torch.cuda.set_device(local_rank)` first. TORCH_DISTRIBUTED_DEBUG=DETAIL compares the calls.",
    "10",
    role="nonsense",
)
REMOTE_ERROR = _entry(
    (
        "ncclRemoteError",
        "remote process exited or there was a network error",
    ),
    "NCCL lost a peer. Either that process ended, or the network between them failed.",
    f"{_OTHERS} If no rank ended earlier, check the network, with NCCL_DEBUG=INFO.",
    "10",
    role="peer-gone",
)

ERRORS = (
    _entry(
        (_NO_ID.format(_STORE_TIMEOUT),),
        "NCCL sets a group up in its first collective, where the others wait for an id from the "
        "group's rank 0. They waited in vain: rank 0 did not come to that call in time.",
        "see what rank 0 was doing: long work such as preparing data, a branch that skips the "
        "call, or an error of its own. If it is only slow, raise init_process_group's `timeout`.",
        "10",
        role="timeout",
    ),
    _entry(
        (r"Ranks? [\d, ]{1,400} failed to pass monitoredBarrier",),
        "The ranks that it names did not reach the barrier in time.",
        "see where they are, with `py-spy dump`.",
        "10",
        role="timeout",
    ),
    _entry(
        (
            r"\[[\d, ]{1,400}\] finished collective #\d+, but didn't join collective #\d+",
            r"ranks \[[\d, ]{1,400}\] are the lagging ranks",
        ),
        "This is torch's desync report. The ranks that it names did not come to the call.",
        "see what kept them: slow work, an error, or a loop that ended early.",
        "10",
        role="timeout",
    ),
    WATCHDOG,
    _entry(
        (
            r"watchdog got stuck for \d+ seconds",
            "Heartbeat monitor timed out",
        ),
        "NCCL's watchdog thread itself stopped, so torch's heartbeat monitor gave up on the "
        "process. A CUDA or NCCL call blocked it, perhaps behind a collective that hangs, or "
        "another thread held the GIL. The log does not say which.",
        "while it hangs, compare the ranks' stacks with `py-spy dump --native`. Raise "
        "TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC only if the job was just slow.",
        "10",
        role="timeout",
    ),
    _entry(
        (
            r"Timed out waiting \d+ms for (?:send|recv) operation to complete",
            "Application timeout caused pair closure",
        ),
        "Gloo waited for a peer that was slow, stuck or in another call. The message comes from "
        "the rank that waited, which need not be the one at fault.",
        "see what the other ranks were doing, or run the script under `ddplab run`, which names "
        "the rank and the line.",
        "04",
        role="timeout",
    ),
    _entry(
        (
            r"Timed out after \d+ seconds waiting for clients\. \d+/\d+ clients joined",
            "Timed out initializing process group in store based barrier"
            r"(?:[^\n]{0,120}?worker_count=\d+[^\n)]{0,40}\))?",
        ),
        "The rendezvous waits until as many processes have joined as the world size says, and "
        "the count did not come out.",
        "check that the world size is the number of processes started (under Slurm, "
        "--ntasks-per-node too), that none failed or was slow on its way, and that all have the "
        "same MASTER_ADDR and MASTER_PORT.",
        "16",
        role="timeout",
    ),
    _entry(
        (
            r"The client socket has timed out after \w+ while trying to connect to \([^)]{0,200}\)",
            r"Error: connect\(\) timed out",
            r"The client socket has failed to connect to any network address of \([^)]{0,200}\)",
        ),
        "The process could not connect to the rendezvous store at that address: nothing "
        "listened there, or the network did not let it through.",
        _ADDRESS,
        "16",
        role="timeout",
    ),
    _entry(
        (r"api\.RendezvousTimeoutError",),
        "torchrun's rendezvous did not complete in time, usually because fewer nodes joined "
        "than --nnodes asks for.",
        "start torchrun on every node, with the same --nnodes, --rdzv-id and --rdzv-endpoint.",
        "16",
        role="timeout",
    ),
    _entry(
        ("Error waiting on exit barrier",),
        "This node's ranks had finished, and its torchrun waited in vain for the other nodes.",
        "read the other nodes' logs: they failed, hung or were still at work.",
        "09",
        role="timeout",
    ),
    _entry(
        (
            r"wait timeout after \d+ms(?:, keys: [\w/.:-]{1,120})?",
            "Socket Timeout",
            r"waitForInput: socket SocketImpl\([^)]{0,200}\) timed out after \d+ms",
            r"Timeout waiting for key: \S{1,120}",
        ),
        "The process waited in the rendezvous store for a key that another one should have "
        "written. That one was not started, was slow or gone, or was making another group.",
        "see that all processes start and reach this point, and that all make the same groups in "
        "the same order. If one is only slow, raise the `timeout`.",
        "16",
        role="timeout",
    ),
    NONSENSE,
    _entry(
        (
            r"DDP expects same model across all ranks, but Rank \d+ has \d+ params, while rank \d+ "
            r"has inconsistent (?:0|-\d+|\d{7,}) params",
        ),
        "That count is not a real one, so the models need not differ. DDP's constructor gathers "
        "the counts, and this shows when that all_gather timed out, failed or met another call.",
        "see that all ranks reach DDP's constructor in time, after the same collectives, each "
        "on its own GPU. If they do, test whether a lone all_reduce works on these GPUs.",
        "10",
        role="nonsense",
    ),
    _entry(
        (_NO_ID.format(_STORE_LOST),),
        "In a group's first collective, the rank asked the rendezvous store for NCCL's id, and "
        "lost the connection. The store's process (rank 0, or the first node's torchrun) had "
        "probably ended.",
        "look for an error or an early exit on rank 0's node.",
        "10",
        role="peer-gone",
    ),
    REMOTE_ERROR,
    _entry(
        (r"NET/IB ?: Got completion (?:from peer \S{1,80} )?with (?:error |status=)\w+",),
        "An InfiniBand or RoCE transfer failed. Either the peer ended, or the network failed.",
        f"{_OTHERS} If no rank ended earlier, have that link checked.",
        role="peer-gone",
    ),
    _entry(
        ("Gloo connectFullMesh failed",),
        "While making a group, gloo could not connect to a peer. Either the peer had ended, or "
        "the address that it gave cannot be reached from here.",
        f"{_OTHERS} If there is none, set GLOO_SOCKET_IFNAME to an interface that joins the nodes.",
        role="peer-gone",
    ),
    _entry(
        (
            "Connection closed by (?:remote )?peer",
            r"Read error \S{1,80} Connection reset by peer",
            "(?:Runtime|DistNetwork)Error: (?:Connection reset by peer|Broken pipe)",
        ),
        "Another process had gone: it crashed, was killed, or finished while this one had calls "
        "left. A broken network looks the same.",
        f"{_OTHERS} If there is none, look for loops of uneven length.",
        "05",
        role="peer-gone",
    ),
    _entry(
        (
            r"api\.RendezvousConnectionError",
            "The connection to the C10d store has failed",
        ),
        "torchrun could not reach the rendezvous store. At the start, that means a wrong or "
        "blocked address, or that no node took it for its own. Later, the store's node has ended.",
        _ADDRESS,
        "16",
        role="peer-gone",
    ),
    _entry(
        (r"api\.RendezvousClosedError",),
        "Another node's torchrun has closed this rendezvous, as it does when its job ends.",
        "read the other nodes' logs. For a new job, use a new --rdzv-id.",
        "09",
        role="peer-gone",
    ),
    _entry(
        (
            "[Ff]ailed to (?:recv, got|send, sent) 0 bytes",
            "TCPStore server has shut down too early",
            "Failed to get exception dump flag from the global store",
        ),
        "The connection to the rendezvous store closed. Its process (rank 0, or the first "
        "node's torchrun) had probably ended.",
        "look for an error or an early exit on rank 0's node.",
        "09",
        role="peer-gone",
    ),
    _entry(
        (
            "NCCL communicator was aborted",
            "Some NCCL operations have failed or timed out",
            "Terminating the process after attempting to dump debug info",
        ),
        "torch gave NCCL up after a timeout or an error. That came earlier, and is not in this "
        "text.",
        "give ddplab the whole log of all nodes.",
        "10",
        role="hint",
    ),
    _entry(
        (r"The server socket has failed to (?:bind|listen)[^\n]{0,200}?Address already in use",),
        "Another process has the rendezvous port. That is harmless if it is this job's own "
        "torchrun. Otherwise it is a second job, or a rank of an earlier one.",
        "look for leftovers with `ddplab doctor`, or choose another port.",
        "09",
        role="hint",
    ),
    _entry(
        ("ChildFailedError",),
        "This is torchrun's own error, and says only that a rank failed.",
        "give ddplab the whole log: the rank's error stands above it, and its exit code below.",
        "09",
        role="hint",
    ),
)
