"""A catalogue of the error messages that are common in distributed jobs, with causes and fixes.

The catalogue has three parts, according to what is at fault: the program, the machines, or another
rank. Each entry's patterns follow the wording in the source of torch, NCCL or the scheduler.
"""

import re
from functools import partial
from typing import Literal, NamedTuple

# The part that an error plays in a failure. It decides which of a log's errors is reported first.
Role = Literal[
    "cause",
    "vague",  # It may be the cause, but a more specific error is preferred if there is one.
    "timeout",
    "nonsense",  # The rank went on with the result of a collective that had gone wrong.
    "peer-gone",  # The connection to another process was lost.
    "stopped",  # The job got a signal. Launchers also send one after something else has failed.
    "hint",  # Healthy jobs print it too, or it only repeats another error.
]
ONLY_LOGS, ONLY_RUNS = ("logs",), ("runs",)


class KnownError(NamedTuple):
    # Regular expressions, of which one must match. Searching for each separately is faster than
    # searching for `a|b`. A report quotes the matched text. In a log, a space also matches a line
    # break.
    patterns: tuple[str, ...]
    why: str
    fix: str
    lesson: str = ""
    role: Role = "cause"
    # Whether the entry applies to logs, to runs that ddplab launched or recorded, or to both.
    holds_in: tuple[str, ...] = ("logs", "runs")
    from_a_log: str = ""  # extra advice that is added only when the error was found in a log


# Errors that a change to the program fixes


UNUSED_PARAMETERS = "Expected to have finished reduction in the prior iteration"
_REHEARSE = "On a laptop, `ddplab run --cpu` finds the line that made such a CPU tensor."
WITHOUT_A_GPU = (
    "not compiled with CUDA",
    "doesn't have NCCL built in",
    r"'torch\._C' has no attribute '_cuda_",
    "Found no NVIDIA driver",
    "No CUDA GPUs are available",
    "Tried to instantiate dummy base class",
    "without ATen_cuda library",
    "only works? with GPU modules",
    "Cannot access accelerator device",
    "CUDAAccelerator",
    "No supported gpu backend",
    "requires CUDA",
)

MISMATCH = KnownError(
    ("Detected mismatch between collectives on ranks",),
    "With TORCH_DISTRIBUTED_DEBUG=DETAIL, torch compares the ranks' calls before it makes them. "
    "Every rank of a group must make the same calls, in the same order, with the same shapes.",
    "look for a collective under an `if` or in a loop of uneven length, or for tensors whose "
    "size depends on the rank's data. `ddplab run --cpu` shows where the ranks part.",
    "06",
    holds_in=ONLY_LOGS,
)

_IN_THE_PROGRAM = (
    KnownError(
        (
            r"Can't (?:pickle|get) local object (?:'[^'\n]{0,200}'|<\w+ [^\s]{1,200}[^>\n]{0,30}>)",
            "Can't pickle <function .{0,200}?>",
        ),
        "Spawn pickles what it sends to a process, and pickle stores a function by its name. A "
        "lambda, or a decorator's inner function, has no name that can be imported.",
        "make it an nn.Module or a function at the top level of a file.",
        "08",
    ),
    KnownError(
        (
            r"Can't get attribute '[^'\n]{0,200}' on <module '__(?:mp_)?main__'",
            r"module '__(?:mp_)?main__' has no attribute '(?!__)\w{1,200}'",  # Python 3.14
        ),
        "A spawned process imports the main module afresh, so it lacks what a notebook cell or "
        'the block under `if __name__ == "__main__"` defined.',
        "move that definition into a file, and import it.",
        "08",
    ),
    KnownError(
        (
            "Tensors must be CUDA and dense",
            "No backend type associated with device type cpu",
        ),
        "NCCL takes only dense CUDA tensors. The usual offender is on the CPU, because it came "
        "from NumPy or was made without a device.",
        'move it to this rank\'s GPU, or make the group with backend="cpu:gloo,cuda:nccl".',
        "08",
        from_a_log=_REHEARSE,
    ),
    KnownError(
        (
            r"Expected all tensors to be on the same device, but (?![^\n]{0,90}cpu)"
            r"[^\n]{0,60}cuda:\d+[^\n]{0,60}?cuda:\d+",
        ),
        "One operation was given tensors on two different GPUs.",
        'call `torch.cuda.set_device(local_rank)` first, and look for a fixed "cuda:0", a '
        "`torch.load` without `map_location`, or a `device_map` that spreads the model.",
        "08",
        holds_in=ONLY_LOGS,
    ),
    KnownError(
        (
            "Expected all tensors to be on the same device"
            r"(?!, but (?![^\n]{0,90}cpu)[^\n]{0,60}cuda:\d+[^\n]{0,60}?cuda:\d)",
        ),
        "`.to(device)` moves parameters, buffers and submodules. A batch, a tensor made without "
        "a device or kept in a plain attribute, and a metric in a plain list or dict stay behind.",
        "move that tensor to this rank's GPU. If it is the model's, register it as a buffer, or "
        "create the metric in `__init__`, as an nn.Module or inside an nn.ModuleDict.",
        "08",
        from_a_log=_REHEARSE,
    ),
    KnownError(
        ("Cannot re-initialize CUDA in forked subprocess",),
        "CUDA was started in a process that then forked, and does not work in the copy.",
        "keep CUDA out of datasets and out of the parent, or use the spawn start method.",
        "09",
    ),
    KnownError(
        (
            r"Duplicate GPU detected ?: rank \d+ and rank \d+",
            "Multiple Ranks are using the same GPU",
        ),
        "NCCL takes one GPU a rank, and two ranks chose the same one.",
        "call `torch.cuda.set_device(local_rank)` first, and start no more ranks than GPUs.",
        "09",
    ),
    KnownError(
        ("CUDA error: invalid device ordinal",),
        "The process asked for a GPU number that it cannot see.",
        "start no more ranks on a node than CUDA_VISIBLE_DEVICES leaves GPUs, and choose the GPU "
        "by LOCAL_RANK, not by RANK.",
        holds_in=ONLY_LOGS,
    ),
    KnownError(
        ("error: unrecognized arguments: --local[-_]rank",),
        "`torch.distributed.launch` and DeepSpeed's launcher pass this flag to the script. Since "
        "torch 2.0 the former spells it --local-rank.",
        'accept both --local-rank and --local_rank, or use torchrun and os.environ["LOCAL_RANK"].',
        holds_in=ONLY_LOGS,
    ),
    KnownError(
        (
            r"error: unrecognized arguments: (?!--local[-_]rank)[^\n]{1,100}",
            r"error: the following arguments are required: [^\n]{1,100}",
        ),
        "The script refused its command line.",
        "correct the arguments. The launcher's own go before the script's name.",
        holds_in=ONLY_LOGS,
    ),
    KnownError(
        (UNUSED_PARAMETERS,),
        "DDP waits for a gradient of every parameter, and the last loss did not use them all.",
        "use or freeze those parameters, or pass `find_unused_parameters=True`.",
        "03",
        from_a_log="If that is set already, see that every output of forward() reaches the loss.",
    ),
    KnownError(
        (
            "Expected to mark a variable ready only once",
            r"Parameter at index \d+ (?:with name \S{1,200} )?has been marked as ready twice",
        ),
        "DDP got a second gradient for one parameter in one step. Reentrant activation "
        "checkpointing does that, and so does a parameter that is used outside forward().",
        "checkpoint with `use_reentrant=False`, and use parameters only inside the wrapped "
        "forward(). If every step has the same graph, `static_graph=True` also allows it.",
        "03",
    ),
    KnownError(
        (
            r"DDP expects same model across all ranks, but Rank \d+ has \d+ params, while rank \d+ "
            r"has inconsistent [1-9]\d{0,5} params",
            "appears not to match (?:sizes|strides) of the same param in process 0",
        ),
        "DDP's constructor compares the ranks' trainable parameters, and they differ. The same "
        "shows if its check met another collective, which only some ranks made.",
        "build and freeze the model alike on every rank, and let all ranks wrap it at the same "
        "point. Look for a size that comes from the rank's own data.",
        "03",
        holds_in=ONLY_LOGS,
    ),
    MISMATCH,
    KnownError(
        (
            r"op\.preamble\.length <= op\.nbytes",
            r"op\.nread == op\.preamble\.nbytes",  # gloo's libuv transport, as on macOS
        ),
        "Gloo received a message of another size than it expected: the ranks' shapes or dtypes "
        "differ, or two different calls met.",
        "gather the sizes, pad, gather and trim. `ddplab run` shows which calls met.",
        "06",
    ),
    KnownError(
        (
            r"message truncated : receiving \d+ bytes instead of \d+",
            "Mismatched collective detected",
        ),
        "NCCL received something other than it expected: the ranks' calls or sizes differ, or "
        "their NCCL settings do.",
        "run with TORCH_DISTRIBUTED_DEBUG=DETAIL, which compares the calls, and give all nodes "
        "the same NCCL version and NCCL_ variables.",
        "06",
        holds_in=ONLY_LOGS,
    ),
    KnownError(
        ("CUDA error: device-side assert triggered",),
        "A GPU kernel's own check failed, most often on an index or a label that is out of "
        "range. Kernels run later than their line, so the traceback may show a later one.",
        "read the `Assertion ... failed` line above it. For the true line, run with "
        "CUDA_LAUNCH_BLOCKING=1, or on the CPU.",
        holds_in=ONLY_LOGS,
    ),
    KnownError(
        ("an illegal memory access was encountered",),
        "A GPU kernel used memory that is not its own. Kernels run later than their line, so "
        "whoever reports it, NCCL's watchdog included, need not be at fault.",
        "find the kernel with CUDA_LAUNCH_BLOCKING=1 or compute-sanitizer. If it is always the "
        "same GPU, look for Xid errors in `dmesg`.",
        holds_in=ONLY_LOGS,
    ),
    KnownError(
        WITHOUT_A_GPU,
        "",
        "this needs a GPU. `ddplab run --cpu` gives the script pretend ones.",
        holds_in=ONLY_RUNS,
    ),
    KnownError(
        ("default process group twice",),
        "",
        "launch() and %%ranks have made the default group already. Remove init_process_group, or "
        "put it under `if not dist.is_initialized()`.",
        holds_in=ONLY_RUNS,
    ),
    KnownError(
        ("ranks, but ddplab started",), "", "make the two numbers agree.", holds_in=ONLY_RUNS
    ),
    KnownError(
        ("cannot be pickled",),
        "",
        "return plain data: tensors, numbers, lists, dicts or a model.",
        holds_in=ONLY_RUNS,
    ),
)


# Errors that come from memory, the network, the hardware or the scheduler


_WORKER = r"DataLoader worker \(pid \d+\) is killed by signal: "
_NCCL_DEBUG = "run with NCCL_DEBUG=INFO, and read the first `NCCL WARN` line of all nodes"

_IN_THE_MACHINES = (
    KnownError(
        (
            r"CUDA out of memory(?!\. Tried to allocate (?:more than 1EB|\d{6,20}\.\d+ GiB))"
            r"(?:\. Tried to allocate [\d.]+ \w+)?",
            "CUDA error: out of memory",
            "Cuda failure (?:2 )?'out of memory'",
        ),
        "A rank that runs out of GPU memory leaves its collectives, and the others time out there.",
        "use a smaller batch or model, and see in `nvidia-smi` whether other processes or ranks "
        "share that GPU. If it comes while a metric gathers, use a binned one.",
        "07b",
    ),
    KnownError(
        (
            r"Detected \d+ oom[-_]kill events?",
            r"Out of memory: Kill(?:ed)? process \d+",
            "OOMKilled",
            r"srun: error: \S{1,99} tasks? \S{1,99} Out Of Memory",
        ),
        "The system killed a process because the job's main memory (RAM, not the GPU's) ran out.",
        "ask for more memory, or use less: every rank and every DataLoader worker may hold its "
        "own copy of the data.",
        "09b",
        holds_in=ONLY_LOGS,
    ),
    KnownError(
        (_WORKER + "Killed",),
        "Something outside sent the worker SIGKILL. Most often that is the system, when main "
        "memory (RAM, not the GPU's) runs out.",
        "confirm it in `dmesg` or the scheduler's log. Then ask for more memory, use fewer "
        "workers, or keep less in the dataset object.",
        "09b",
        holds_in=ONLY_LOGS,
    ),
    KnownError(
        (
            _WORKER + "Bus error",
            "Unexpected bus error encountered in worker",
            r"unable to write to file </torch_\w+>",
        ),
        "DataLoader workers pass batches through shared memory, and this is what they usually "
        "say when /dev/shm is full.",
        "check `df -h /dev/shm`. Give a container more with --shm-size or --ipc=host, or use "
        "fewer workers.",
        "09b",
        holds_in=ONLY_LOGS,
    ),
    KnownError(
        (
            _WORKER + "(?:Segmentation fault|Floating point exception|Illegal instruction)",
            "Unexpected segmentation fault encountered in worker",
        ),
        "Native code crashed in a DataLoader worker.",
        "run with num_workers=0 and PYTHONFAULTHANDLER=1, which shows the line.",
        "09b",
        holds_in=ONLY_LOGS,
    ),
    KnownError(
        (
            r"Error while (?:creating|attaching to) shared memory segment \S{1,80}",
            r"failed to extend /dev/shm/nccl\S{0,80}",
            "posix_fallocate failed : No space left on device",
        ),
        "NCCL could not get the shared memory through which a node's ranks talk.",
        "check `df -h /dev/shm`. Give a container more with --shm-size or --ipc=host.",
        holds_in=ONLY_LOGS,
    ),
    KnownError(
        (
            "Bootstrap : no socket interface found",
            r"Unable to find address for: [\w.-]{1,40}",
        ),
        "The backend found no network interface of the name that it was given, or none at all.",
        "set NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME to an interface that `ip addr` lists on "
        "that node.",
        holds_in=ONLY_LOGS,
    ),
    KnownError(
        (
            r"Error: The server socket has failed to listen on any local network address\."
            r"[^\n]{0,200}?[Aa]ddress already in use",
            "RuntimeError: Address already in use",
            "EADDRINUSE, message: address already in use",
        ),
        "Another process has the rendezvous port: a second job, or a rank of an earlier one.",
        "look for leftovers with `ddplab doctor`, or choose another port. On one node, "
        "`torchrun --standalone` finds a free one.",
        "09",
        holds_in=ONLY_LOGS,
    ),
    KnownError(
        (r"The server socket has failed to listen on any local network address\.(?=\s+Traceback)",),
        "The rendezvous store could not open its port. Most often another process has it.",
        "read the reason in the lines above. If the address is in use, look for leftovers with "
        "`ddplab doctor`, or choose another port.",
        "09",
        holds_in=ONLY_LOGS,
    ),
    KnownError(
        ("uncorrectable (?:ECC|NVLink) error",),
        "The GPU reports a fault in its memory or on a link. That points to the hardware.",
        "leave that node out, and give its `dmesg` and `nvidia-smi -q` to whoever runs it.",
        holds_in=ONLY_LOGS,
    ),
    KnownError(
        ("CUDA driver version is insufficient for CUDA runtime version",),
        "torch or NCCL was built for a newer CUDA than this node's driver supports.",
        "install builds for the CUDA version that `nvidia-smi` shows, or update the driver.",
        holds_in=ONLY_LOGS,
    ),
    KnownError(
        ("DUE TO (?:TIME LIMIT|PREEMPTION|NODE FAILURE|JOB REQUEUE)",),
        "Slurm ended the job, for the reason that it gives. That does not show whether the job "
        "was still making progress.",
        "see when it last printed. If that was long before, it hung. If not, resume from a "
        "checkpoint.",
        role="stopped",
        holds_in=ONLY_LOGS,
    ),
    KnownError(
        (
            r"Received (?:1|Signals\.SIGHUP) death signal",
            r"Process \d+ got signal: 1\b",
        ),
        "torchrun was sent SIGHUP, as happens when its terminal or SSH session closes, and it "
        "ended the ranks. `nohup` does not prevent that, since torchrun handles the signal itself.",
        "start the job in tmux or screen, or with `setsid`.",
        holds_in=ONLY_LOGS,
    ),
    KnownError(
        (
            r"Received (?:15|Signals\.SIGTERM) death signal",
            r"Process \d+ got signal: 15\b",
            r"CANCELLED AT [\dT:-]{1,30}(?= (?:\*\*\*|DUE to SIGNAL|DUE TO TASK FAILURE))",
            f"{_WORKER}(?:Terminated|Hangup)",
        ),
        "Something outside asked the job to end: a scheduler, a container's manager or a person. "
        "Schedulers also do so when another node of the job has failed.",
        "ask the scheduler why (`sacct`, `kubectl describe`), and read the other nodes' logs.",
        role="stopped",
        holds_in=ONLY_LOGS,
    ),
    KnownError(
        (
            r"KeyboardInterrupt(?![\w(),:])",
            r"Received (?:2|Signals\.SIGINT) death signal",
            r"Process \d+ got signal: 2\b",
        ),
        "The job was interrupted, as by Ctrl-C. A traceback then shows where a process stood, "
        "not what was wrong.",
        "if it hung, compare where each rank stood, or run it under `ddplab record`.",
        "10",
        role="stopped",
        holds_in=ONLY_LOGS,
    ),
    KnownError(
        (
            "Fatal Python error: (?:Segmentation fault|Bus error|Illegal instruction)",
            "double free or corruption",
            r"free\(\): invalid (?:pointer|size|next size)",
            r"Caught signal 11 \(Segmentation fault",
        ),
        "Native code crashed: torch, an extension or a library beneath them.",
        "read the crash's stack, which PYTHONFAULTHANDLER=1 prints, and check that the library "
        "there was built for this torch and CUDA.",
        holds_in=ONLY_LOGS,
    ),
    KnownError(
        (
            r"DataLoader worker \(pid[(s)]{0,3} [\d, ]{1,200}\) "
            "(?:exited unexpectedly|is killed by signal: Aborted)",
        ),
        "A DataLoader worker died. This message does not say why: lack of memory or of /dev/shm, "
        "or a crash in the dataset's code.",
        "read what the worker printed before, or run with num_workers=0 to see its error.",
        "09b",
        role="vague",
        holds_in=ONLY_LOGS,
    ),
    KnownError(
        (
            "ncclUnhandledCudaError",
            "unhandled cuda error",
        ),
        "A CUDA call failed inside NCCL. That may be a full GPU, a driver that does not fit, or "
        "an earlier kernel's error.",
        f"{_NCCL_DEBUG}, which names CUDA's error.",
        role="vague",
        holds_in=ONLY_LOGS,
    ),
    KnownError(
        (
            "ncclSystemError",
            "unhandled system error",
        ),
        "A system call failed inside NCCL: on a socket, shared memory or the network card. Older "
        "versions also say this when a peer has exited.",
        f"look for a rank that failed earlier. If none did, {_NCCL_DEBUG}. Check "
        "NCCL_SOCKET_IFNAME and the size of /dev/shm.",
        role="vague",
        holds_in=ONLY_LOGS,
    ),
    KnownError(
        (
            "ncclInternalError",
            "internal error(?= - please report this issue to the NCCL|, NCCL)",
        ),
        "One of NCCL's own checks failed. The name says little: some versions also report "
        "network errors and lost peers in this way.",
        f"look for a rank that failed earlier. If none did, {_NCCL_DEBUG}.",
        role="vague",
        holds_in=ONLY_LOGS,
    ),
    KnownError(
        (
            "ncclInvalidUsage",
            "ncclInvalidArgument",
            r"invalid (?:usage|argument)(?= \(run with NCCL_DEBUG|, NCCL)",
        ),
        "NCCL refused a call or its set-up. Two ranks on one GPU are a common reason.",
        f"see that each rank has a GPU of its own. Then {_NCCL_DEBUG}.",
        role="vague",
        holds_in=ONLY_LOGS,
    ),
    KnownError(
        (
            "CUDA error: (?!out of mem|invalid device ord|device-side|an illegal mem|uncorrectable)"
            r"\w[\w (),/-]{0,80}",
        ),
        "CUDA reported an error. Kernels run later than their line, so it may be an earlier "
        "one's, and whoever reports it need not be at fault.",
        "run with CUDA_LAUNCH_BLOCKING=1, which gives the true line. If it is always the same "
        "GPU, look for Xid errors in `dmesg`.",
        role="vague",
        holds_in=ONLY_LOGS,
    ),
)


# Errors that a rank gets because of another rank, or because of the network between them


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

_SECONDARY = (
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


# Looking an error up


# What a backend raises when a peer does not answer in time, or has exited.
TIMED_OUT = re.compile(r"timed out|wait timeout|failed to pass monitoredBarrier", re.I)
PEER_GONE = re.compile(r"connection (was |likely )*(closed|reset)|broken pipe|pair closure", re.I)

UNREADABLE_FILE = re.compile(r"^FileNotFoundError|^EOFError|PytorchStreamReader failed reading zip")

# The order matters: if two entries match one message, the earlier one is used.
KNOWN_ERRORS = (*_IN_THE_PROGRAM, *_IN_THE_MACHINES, *_SECONDARY)


def cause_in_a_run(message: str) -> KnownError | None:
    """Look up an exception that ended a rank, in a run that ddplab launched or recorded."""
    for error in KNOWN_ERRORS:
        is_eligible = error.role == "cause" and "runs" in error.holds_in
        if is_eligible and any(re.search(p, message) for p in error.patterns):
            return error
    return None
