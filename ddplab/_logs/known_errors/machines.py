"""Errors that come from memory, the network, the hardware or the scheduler."""

from ddplab._logs.known_errors.entry import ONLY_LOGS, KnownError

_WORKER = r"DataLoader worker \(pid \d+\) is killed by signal: "
_NCCL_DEBUG = "run with NCCL_DEBUG=INFO, and read the first `NCCL WARN` line of all nodes"

ERRORS = (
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
