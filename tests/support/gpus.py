"""A fake nvidia-smi, whose answer a test can change."""

NO_DRIVER = "NVIDIA-SMI has failed because it couldn't communicate with the NVIDIA driver."
MISMATCH = "Failed to initialize NVML: Driver/library version mismatch"


def listing(count):
    return [f"{number}, GPU-{number}bcdef01-2345" for number in range(count)]


def install_nvidia_smi(directory, lines, code=0):
    directory.mkdir(exist_ok=True)
    text = "".join(f"{line}\n" for line in lines)
    draft = directory / "draft"
    draft.write_text(f"#!/bin/sh\ncat <<'END'\n{text}END\nexit {code}\n")
    draft.chmod(0o755)
    draft.rename(directory / "nvidia-smi")
