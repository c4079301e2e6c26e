"""The gradient accumulation settings and state, which follow accelerate's when it is in use."""

import weakref
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from pystate.state._control import missing_attribute
from pystate.state._partial import first_use
from pystate.state._peer import accelerate_state


@dataclass
class GradientAccumulationPlugin:
    """The settings for gradient accumulation, to pass to `GradientState`.

    Args:
        num_steps: The number of batches for each optimizer step. None means 1.
        adjust_scheduler: Whether the scheduler's steps should allow for the accumulation.
        sync_with_dataloader: Whether the last batch of a dataloader ends an accumulation.
        sync_each_batch: Whether the ranks all-reduce gradients at every batch, which can save
            memory.

    Raises:
        ValueError: `num_steps` is below 1.
    """

    num_steps: int | None = None
    adjust_scheduler: bool = True
    sync_with_dataloader: bool = True
    sync_each_batch: bool = False

    def __post_init__(self) -> None:
        if self.num_steps is not None and self.num_steps < 1:
            raise ValueError(f"num_steps={self.num_steps} must be 1 or more.")

    def to_dict(self) -> dict[str, Any]:
        """Return all fields as a dict."""
        return asdict(self)

    def to_kwargs(self) -> dict[str, Any]:
        """Return the fields that differ from their defaults, as a dict."""
        defaults = type(self)().to_dict()
        return {name: value for name, value in self.to_dict().items() if value != defaults[name]}


class _Values:
    """Holds the three live attributes while accelerate's GradientState is not there to do so."""

    def __init__(self) -> None:
        self.sync_gradients = True
        self.plugin_kwargs: dict[str, Any] = {}
        self._references: list[weakref.ref[Any]] = []

    @property
    def dataloader_references(self) -> list[Any]:
        return [None, *(loader for ref in self._references if (loader := ref()) is not None)]

    @dataloader_references.setter
    def dataloader_references(self, loaders: Iterable[Any]) -> None:
        self._references = [weakref.ref(loader) for loader in loaders if loader is not None]


class GradientState:
    """Whether gradients are due to be synchronised, and which dataloader is being read.

    All instances share one state. Once accelerate's own GradientState is initialised, reads and
    writes go to that state.

    Args:
        gradient_accumulation_plugin: Settings that replace the current ones. None keeps them.

    Attributes:
        sync_gradients: Whether the current batch ends an accumulation. It starts as True.
        plugin_kwargs: The plugin's fields that differ from their defaults.
        dataloader_references: None, followed by the dataloaders that are being iterated. The state
            holds them by weak reference.
    """

    _shared_state: ClassVar[dict[str, Any]] = {}
    _LIVE = ("sync_gradients", "plugin_kwargs", "dataloader_references")

    sync_gradients: bool
    plugin_kwargs: dict[str, Any]
    dataloader_references: list[Any]

    def __init__(
        self, gradient_accumulation_plugin: GradientAccumulationPlugin | None = None
    ) -> None:
        self.__dict__ = self._shared_state
        with first_use:
            if not self.initialized:
                self.__dict__["_own"] = _Values()
            if gradient_accumulation_plugin is not None:
                self.plugin_kwargs = gradient_accumulation_plugin.to_kwargs()

    @property
    def initialized(self) -> bool:
        """Whether the shared state has been set up."""
        return "_own" in self.__dict__

    @property
    def num_steps(self) -> int:
        """The number of batches for each optimizer step; 1 by default."""
        return int(self.plugin_kwargs.get("num_steps", 1))

    @property
    def adjust_scheduler(self) -> bool:
        """Whether `plugin_kwargs` asks for the scheduler to allow for the accumulation.

        As in accelerate, this is False even with a plugin that leaves the field at True.
        """
        return bool(self.plugin_kwargs.get("adjust_scheduler", False))

    @property
    def sync_with_dataloader(self) -> bool:
        """Whether the last batch of a dataloader ends an accumulation; True by default."""
        return bool(self.plugin_kwargs.get("sync_with_dataloader", True))

    @property
    def active_dataloader(self) -> Any:
        """The innermost dataloader of accelerate's that is being iterated, or None."""
        return self.dataloader_references[-1]

    @property
    def in_dataloader(self) -> bool:
        """Whether there is an active dataloader."""
        return self.active_dataloader is not None

    @property
    def end_of_dataloader(self) -> bool:
        """Whether the active dataloader is at its last batch."""
        return bool(getattr(self.active_dataloader, "end_of_dataloader", False))

    @property
    def remainder(self) -> int:
        """The number of real samples in the last batch, over all ranks.

        It is 0 if the last batch has no duplicates, and -1 if the number is unknown.
        """
        return int(getattr(self.active_dataloader, "remainder", -1))

    def _set_sync_gradients(self, sync_gradients: bool) -> None:
        self.sync_gradients = sync_gradients

    def _add_dataloader(self, dataloader: Any) -> None:
        self.dataloader_references = [*self.dataloader_references, dataloader]

    def _remove_dataloader(self, dataloader: Any) -> None:
        loaders = self.dataloader_references
        self.dataloader_references = [loader for loader in loaders if loader is not dataloader]

    @staticmethod
    def _reset_state() -> None:
        GradientState._shared_state.clear()

    def __repr__(self) -> str:
        if not self.initialized:
            return "GradientState (not initialised)"
        return (
            f"Sync Gradients: {self.sync_gradients}\n"
            f"At end of current dataloader: {self.end_of_dataloader}\n"
            f"Extra samples added: {self.remainder}\n"
            f"Gradient accumulation plugin: {self.plugin_kwargs}\n"
        )

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._LIVE:
            setattr(self._values(name), name, value)
        else:
            super().__setattr__(name, value)

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            if name not in self._LIVE:
                raise missing_attribute(self, name, self.initialized)
            return getattr(self._values(name), name)

    def _values(self, attribute: str) -> Any:
        """Return the object that holds the live attributes: accelerate's state, or pystate's."""
        if not self.initialized:
            raise missing_attribute(self, attribute, False)
        return accelerate_state("GradientState") or self.__dict__["_own"]
