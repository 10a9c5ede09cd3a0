"""Environments in threads may all have their source parsed at once."""

import argparse
import gc
import time
from concurrent.futures import ThreadPoolExecutor

from rollyard.envs.portable import python_source


def test_threads_parse_at_once_although_the_garbage_collector_switches_between_them():
    def parse_at_depth(depth):
        if depth:
            return parse_at_depth(depth - 1)
        return python_source.parse(python_source.source_of(argparse.Action)).body[0].name

    gc.callbacks.append(switch := lambda *_: time.sleep(0.0001))
    try:
        with ThreadPoolExecutor(4) as threads:
            assert list(threads.map(parse_at_depth, range(8))) == ["Action"] * 8
    finally:
        gc.callbacks.remove(switch)
    assert gc.isenabled()
