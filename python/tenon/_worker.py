"""Makes a worker of `multiprocessing` leave its jobs, as any other process does when it exits.

A forked worker ends with `os._exit`, which skips `atexit`. Its peers would take that for a death.
A spawned one does run `atexit`, but hides the exception that ended it from the interpreter.
"""

import os
import sys
import threading

from . import _tenon

# Below the priorities of multiprocessing's own finalizers, so that it runs last.
_PRIORITY = -1000
_registered_in: int | None = None


def leave_at_end() -> None:
    """Arranges to leave when this process ends, if it is a worker."""
    global _registered_in
    if "multiprocessing" not in sys.modules or _registered_in == os.getpid():
        return
    import multiprocessing.util

    if multiprocessing.parent_process() is not None:
        _registered_in = os.getpid()
        multiprocessing.util.Finalize(None, _finalize, exitpriority=_PRIORITY)


def _finalize() -> None:
    # Finalizers run while the exception that ended the worker, if any, is on its way out.
    raised = sys.exc_info()[1]
    if raised is not None and not isinstance(raised, SystemExit):
        _tenon._leave(raised)
    elif _is_spawned():
        # The program's own exit handlers may still need its groups.
        return
    elif _other_threads():
        # The worker waits for its threads only after the finalizers, and they may use a group.
        threading.Thread(target=_leave_last, name="tenon-exit", daemon=False).start()
    else:
        _tenon._leave()


def _is_spawned() -> bool:
    """A worker begins by making the method that started it its default."""
    import multiprocessing

    return multiprocessing.get_start_method(allow_none=True) == "spawn"


def _leave_last() -> None:
    while threads := _other_threads():
        threads[0].join()
    _tenon._leave()


def _other_threads() -> list[threading.Thread]:
    """The threads, besides this one, that the process will wait for."""
    this = threading.current_thread()
    return [t for t in threading.enumerate() if t is not this and t.is_alive() and not t.daemon]
