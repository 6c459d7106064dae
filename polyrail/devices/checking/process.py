"""Runs checks in a child process, which a kernel's fault can ruin without harm to the engine.

After an illegal memory access, a driver refuses every later call of that process.
"""

import os
import pickle
import signal
import subprocess
import sys
from multiprocessing import Pipe
from multiprocessing.connection import Connection

from polyrail.devices.checking.run import KernelCheck, Outcome, run_check
from polyrail.devices.contract import Claim, Device
from polyrail.errors import DeviceError, first_line
from polyrail.parent_process import signal_when_parent_ends

TIMEOUT_SECONDS = 300
"""For one check, with the compilation of its kernels."""
FAULT_SIGNALS = {signal.SIGABRT, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGSEGV}
"""Any other signal comes from outside: the host ran out of memory, or somebody ended the job."""


class CheckProcess:
    def __init__(self, device: Device) -> None:
        """Raises `DeviceError` if no other process can open the device, as in exclusive mode."""
        try:
            opener = pickle.dumps((type(device), Claim(card=device.torch_device.index)))
            self._connection, theirs = Pipe()
            path = os.pathsep.join(os.path.abspath(folder) for folder in sys.path)  # noqa: PTH100
            with theirs:
                self._process = subprocess.Popen(
                    [sys.executable, "-P", "-m", __name__, str(theirs.fileno())],
                    env=os.environ | {"PYTHONPATH": path},
                    pass_fds=[theirs.fileno()],
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,
                    start_new_session=True,  # so that Ctrl-C is not taken for a kernel's crash
                )
        except (OSError, pickle.PicklingError, AttributeError) as error:
            raise DeviceError(first_line(error)) from error
        try:
            self._connection.send_bytes(opener)
            answer = self._connection.recv() if self._connection.poll(TIMEOUT_SECONDS) else "a hang"
        except (EOFError, OSError):
            answer = "a crash"
        except BaseException:
            self.close()
            raise
        if answer != [kernel.__name__ for kernel in device.kernels()]:
            self.close()
            raise DeviceError(answer if isinstance(answer, str) else "it has other kernels there")

    def run(self, check: KernelCheck) -> Outcome:
        try:
            self._connection.send(check)
            if not self._connection.poll(TIMEOUT_SECONDS):
                return Outcome(f"it did not finish in {TIMEOUT_SECONDS} s")
            outcome: Outcome = self._connection.recv()
        except (EOFError, OSError):
            status = self._process.wait()
            if status < 0 and -status not in FAULT_SIGNALS:
                return Outcome(None, is_conclusive=False)
            how = signal.strsignal(-status) if status < 0 else f"exit status {status}"
            return Outcome(f"it crashed its process: {how}")
        return outcome

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._connection.close()


def _serve(connection: Connection) -> None:
    """Answers with the names of the device's kernels, and then with each check's outcome."""
    try:
        device_class, claim = connection.recv()
        device = device_class(claim)
        connection.send([kernel.__name__ for kernel in device.kernels()])
    except Exception as error:
        connection.send(first_line(error))
        return
    while True:  # until the parent kills this process, or has died and so closed the connection
        connection.send(run_check(device, connection.recv()))


if __name__ == "__main__":
    signal_when_parent_ends(signal.SIGKILL)  # a kernel that hangs would keep the card for ever
    _serve(Connection(int(sys.argv[1])))
