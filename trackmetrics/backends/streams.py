"""Keeps buffered tensors valid when the caller changes CUDA streams."""

from typing import Any

import torch

from trackmetrics.backends.trees import iterate_arrays


class StreamTracker:
    """Remembers the stream of each CUDA device on which some tensors were last used."""

    def __init__(self) -> None:
        self._streams: dict[torch.device, torch.Stream] = {}

    def __reduce__(self) -> tuple[type[StreamTracker], tuple[()]]:
        return StreamTracker, ()

    def follow(self, device: torch.device, *trees: Any) -> None:
        """Make the tensors in `trees` safe to use on the current stream of `device`, without waiting on the host."""
        if device.type != "cuda":
            return
        if torch.cuda.is_current_stream_capturing():
            raise RuntimeError("metrics cannot be updated inside a CUDA graph capture; update them after each replay")
        stream = torch.accelerator.current_stream(device.index)
        if (previous := self._streams.setdefault(device, stream)) != stream:
            stream.wait_stream(previous)
            self._streams[device] = stream
            tensor: Any
            for tensor in iterate_arrays(trees):
                if tensor.device == device:
                    tensor.record_stream(stream)
