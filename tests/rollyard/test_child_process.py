"""Real children, with each of the two kinds of message."""

import itertools
import signal
import sys

import pytest

from rollyard.core.child_process import SocketChild, StdioChild, read_messages, write_message
from tests.support.sites import is_alive, until


def python(script):
    return [sys.executable, "-u", "-c", f"from rollyard.core.child_process import *\n{script}"]


def test_a_child_answers_on_its_socket_and_its_end_is_explained():
    child = SocketChild(
        python(
            "with connect_to_parent() as parent:\n"
            "    parent.send_bytes(parent.recv_bytes().upper())\n"
            "sys.exit(3)"
        )
    )
    child.send(b"hello")
    assert child.receive() == b"HELLO"
    with pytest.raises(EOFError):
        child.receive()
    assert child.ending() == "exit code 3"


def test_messages_are_told_from_prints_and_a_long_text_keeps_its_ends():
    child = StdioChild(python("print('plain'); write_message(1, text='<' + 'x' * 9000 + '>')"))
    assert child.exit_status(60) == 0
    printed, message = child.last_messages()
    child.kill()
    assert printed == {"printed": "plain"} and list(child.last_printed) == ["plain"]
    assert len(message["text"]) < 4000 and message["text"].strip("<x>") == "\n[...]\n"


def test_long_messages_of_two_tasks_fit_slurms_lines_and_may_be_interleaved(tmp_path):
    sent = [{"error": "InputError", "text": f"{rank} é + . " * 200} for rank in range(2)]
    outputs = []
    for rank, message in enumerate(sent):
        with (tmp_path / str(rank)).open("w+b") as file:
            write_message(file.fileno(), **message)
            file.seek(0)
            outputs.append([b"%d: %s" % (rank, line) for line in file])
    lines = list(itertools.chain(*zip(*outputs, strict=True)))
    assert len(lines) > 2 and max(map(len, lines)) < 1024
    assert list(read_messages(lines)) == sent


def test_a_child_and_its_own_children_die_when_its_input_closes():
    child = StdioChild(
        python(
            "die_with_parent()\n"
            "write_message(1, pid=subprocess.Popen(['sleep', '600']).pid)\n"
            "time.sleep(600)"
        )
    )
    [message] = child.messages(60)
    child.close_input()
    assert child.exit_status(60) == -signal.SIGKILL
    until(lambda: not is_alive(message["pid"]), "the end of the grandchild", 60)
