"""Runs wolfpine for the ttnn whose process id is the argument. ttnn starts this, and neither outlives the other."""

import os
import signal
import sys
import threading
import time


def end_with(client):
    while os.getppid() == client:
        time.sleep(0.5)
    os._exit(0)


def main():
    import pynng

    client = int(sys.argv[1])
    threading.Thread(target=end_with, args=(client,), daemon=True).start()
    os.environ["TT_SIM_NO_HOST_STOP"] = "1"

    # Both wolfpine and this ttnn expect the other to listen, on a local socket.
    if not os.environ["NNG_SOCKET_ADDR"].startswith("ipc://"):
        sys.exit("NNG_SOCKET_ADDR must name a local socket.")
    socket = pynng.Pair1
    pynng.Pair1 = lambda dial: socket(listen=dial, recv_max_size=0)

    failed = True
    try:
        from framework.sim.wormhole.__main__ import main as simulate

        failed = bool(simulate([]))
    finally:
        if failed:  # ttnn would wait for an answer for ever
            os.kill(client, signal.SIGTERM)


if __name__ == "__main__":
    main()
