"""A stand-in for NVIDIA's driver: an `nvidia-smi` that lists GPUs, which nothing can use."""

import os


def pretend_gpus(monkeypatch, folder, count):
    program = folder / "driver/nvidia-smi"
    program.parent.mkdir()
    lines = [f"echo GPU-{index}" for index in range(count)] or ["echo No devices were found"]
    program.write_text("\n".join(["#!/bin/sh", *lines]))
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{program.parent}:{os.environ['PATH']}")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")  # so that it is restored after the test
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
