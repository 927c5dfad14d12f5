"""A backend owns a model's device, stream, buffers and engines."""

from collections.abc import Callable, Sequence
from typing import Literal, Protocol, TypeVar

from maskrt.core.call_options import CallOptions
from maskrt.kernels.batch import Batch
from maskrt.kernels.device import Array, Device
from maskrt.kernels.resize import ResizePlan
from maskrt.runtime.bundle import Bundle
from maskrt.runtime.engines import Engine

T = TypeVar("T")

# A pipeline's method that enqueues work. It must not wait for the device or branch on its data.
Step = Callable[[Batch], None]


class StepRunner(Protocol):
    def run_step(self, step: Step, batch: Batch, repeat_count: int = 1) -> None:
        """Run one of the prepared steps `repeat_count` times, and wait once for the device."""


class Backend(Protocol):
    device: Device
    device_name: str
    engine_name: str  # one of `settings.ENGINES`
    graph_form: Literal["cpu", "gpu"]
    head_rows: int  # the most boxes of an image in one run of a mask head

    @property
    def engine_hashes(self) -> Sequence[str]:
        """Of the loaded engines; a passed accuracy check is cached under them."""

    def open_engine(self, bundle: Bundle, role: str) -> Engine: ...

    def prepare_steps(self, steps: Sequence[Step]) -> StepRunner:
        """A step may read the arrays that earlier ones leave in the batch."""

    def process_batch(
        self,
        process: Callable[[Batch], T],
        images: Sequence[Array],
        plans: Sequence[ResizePlan],
        options: Sequence[CallOptions],
    ) -> T:
        """Call `process` on a batch of the images, from any thread. It must copy what it keeps."""
