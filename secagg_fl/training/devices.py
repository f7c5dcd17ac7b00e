"""What differs on a GPU."""

import torch

_WITHOUT_FLOAT64 = ("mps",)


def on_device(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    is_too_wide = tensor.dtype == torch.float64 and device.type in _WITHOUT_FLOAT64
    return (tensor.float() if is_too_wide else tensor).to(device)


def widened(tensor: torch.Tensor) -> torch.Tensor:
    return (tensor.cpu() if tensor.device.type in _WITHOUT_FLOAT64 else tensor).double()


def is_usable(device: torch.device) -> bool:
    """After a device-side assert, CUDA fails every call until the process ends. A full device recovers."""
    try:
        (torch.ones(1, device=device) + 1).item()  # which waits for the kernels that are still queued
    except RuntimeError as error:
        return isinstance(error, torch.OutOfMemoryError) or "out of memory" in str(error)
    return True
