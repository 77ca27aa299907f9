"""Starts mur-mcp as a fork of a process that has done its imports, which are nine tenths of a start.

`preloaded.py listen SOCKET` is that process. `preloaded.py run SOCKET ARGUMENTS` stands for the program: it
hands over its streams, variables and folder, passes signals on, and ends as the program does. So its pid is
not the program's, which `tell-pid` in place of `run` writes to stderr.
"""

import marshal
import os
import signal
import socket
import sys


def run(address, *arguments, tell_pid=False):
    connection = socket.socket(socket.AF_UNIX)
    connection.connect(address)
    socket.send_fds(connection, [b" "], range(3))
    connection.sendall(marshal.dumps((arguments, dict(os.environ), os.getcwd(), tell_pid)))
    os.closerange(0, 3)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda number, _: connection.send(bytes([number])))
    os._exit(connection.recv(1)[0])


def listen(address):
    """Until stdin closes. Returns only in a process that is to be the program."""
    import gc
    import select

    from pydantic import BaseModel

    # As `main` does before its imports.
    gc.disable()
    BaseModel.model_config["defer_build"] = True
    import mur_mcp.cli.app
    import mur_mcp.mcp.lifetime  # noqa: F401

    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with socket.create_server(address, family=socket.AF_UNIX) as listener:
        print(flush=True)
        while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
            connection, _ = listener.accept()
            if not os.fork():
                return connection
            connection.close()
    os._exit(0)


def become_program(connection):
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    streams = socket.recv_fds(connection, 1, 3)[1]
    with connection.makefile("rb", buffering=0) as request:
        arguments, variables, folder, tell_pid = marshal.load(request)
    if pid := os.fork():
        for stream in streams:
            os.close(stream)
        attend(pid, connection)
    connection.close()
    for target, stream in enumerate(streams):
        os.dup2(stream, target)
        os.close(stream)
    os.environ.clear()
    os.environ.update(variables)
    os.chdir(folder)
    sys.argv[:] = ["mur-mcp", *arguments]
    if tell_pid:
        print(os.getpid(), file=sys.stderr)


def attend(pid, connection):
    import threading

    def pass_signals_on():
        while number := connection.recv(1):
            os.kill(pid, number[0])
        os.kill(pid, signal.SIGKILL)

    threading.Thread(target=pass_signals_on).start()
    try:
        code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        connection.send(bytes([code if code >= 0 else 128 - code]))
    finally:
        os._exit(0)


if sys.argv[1] == "listen":
    become_program(listen(sys.argv[2]))
    from mur_mcp.cli.entry import main

    main()
else:
    run(*sys.argv[2:], tell_pid=sys.argv[1] == "tell-pid")
