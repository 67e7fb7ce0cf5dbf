"""A fitted model: a prior, and the labels of the record that it learned from."""

import os
from functools import cached_property
from html import escape
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
lazy from matplotlib.figure import Figure

from xguard.grid.clock import describe_step
from xguard.grid.signature import Signature
from xguard.priors import storage
from xguard.priors.base import PRIORS, Prior, restore_prior
lazy from xguard.plots.curves import training_curves


class Model:
    """Made by `xguard.fit` or `xguard.load`.

    `training` reports each network's steps, seconds, held-out RMSE over that of the Gaussian
    estimate, and validation curve. `source` is the shipped name or the file that holds the model.
    """

    def __init__(self, prior: Prior, signature: Signature, training: dict[str, Any]) -> None:
        self.prior, self.signature, self.training = prior, signature, training
        self.source: str | None = None
        counts = (len(signature.levels.get(name, [None])) for name in signature.variables)
        parts = (1 + (name in signature.directions) for name in signature.variables)
        pairs = zip(counts, parts, strict=True)
        prior.geometry.levels = tuple(count for count, own in pairs for _ in range(own))

    @property
    def kind(self) -> str:
        return self.prior.kind

    @cached_property
    def checksum(self) -> str:
        """The SHA-256 of what the model's file holds, without the record of its training."""
        return storage.digest(*self._contents())

    @cached_property
    def hash(self) -> str:
        """The SHA-256 of all that decides the samples, which includes any code of the user's."""
        code = self.prior.code
        return storage.digest({self.checksum: code}, {}) if code else self.checksum

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one safetensors file. An interrupted save leaves any older file whole."""
        if type(self.prior) not in PRIORS.values():
            raise ValueError(
                f"A file would open as a plain {self.kind} prior, and not as this "
                f"{type(self.prior).__name__}. Register that class as a kind of its own."
            )
        target = Path(path).expanduser().absolute()
        self.write(target)
        if self.source is None or Path(self.source).is_absolute():  # A shipped name stays true.
            self.source = str(target)

    def write(self, path: Path) -> None:
        """Write the file, without making it the model's `source`."""
        header, tensors = self._contents()
        storage.write(path, "model", header | {"training": self.training}, tensors)

    @classmethod
    def read(cls, path: Path, code: Any = None) -> Model:
        header, tensors = storage.read(path, "model")
        arrays = {name: t.numpy() for name, t in storage.section(tensors, "labels").items()}
        prior = restore_prior(header["prior"], storage.section(tensors, "prior"), code)
        model = cls(prior, Signature.from_plain(header["labels"], arrays), header["training"])
        model.source = str(path)
        return model

    def _contents(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        labels, arrays = self.signature.to_plain()
        tensors = {f"labels.{name}": torch.tensor(array) for name, array in arrays.items()}
        tensors |= self.prior.state_dict(prefix="prior.")
        return {"labels": labels, "prior": self.prior.header()}, tensors

    def __dask_tokenize__(self) -> str:
        return self.hash

    def plot(self) -> Figure:
        """Draw each network's held-out error during training."""
        return training_curves(self.training.get("stages", {}))

    def _facts(self) -> dict[str, str]:
        signature = self.signature
        variables = (f"{n} [{units}]" if units else n for n, units in signature.variables.items())
        facts = {
            "variables": ", ".join(variables),
            "grid": str(signature.grid),
            "time step": describe_step(signature.step, signature.calendar),
            "history": f"{self.prior.order} frame(s)",
            "fitted on": " to ".join(signature.period),
        }
        if signature.forcing:
            facts["forcing"] = ", ".join(signature.forcing)
        facts |= self.prior.facts()
        for name, stage in self.training.get("stages", {}).items():
            score = f"{stage.get('score', 'RMSE')} {stage['relative_error']:.3g}"
            gain = f"held-out {score} of the Gaussian estimate's"
            facts[name] = f"{stage['steps']} steps; {gain}"
        return facts

    def __repr__(self) -> str:
        lines = (f"{name:<10} {text}" for name, text in self._facts().items())
        return "\n".join([f"<xguard.Model {self.kind} {self.hash[:12]}>", *lines])

    def _repr_html_(self) -> str:
        cell = '<{0} style="text-align: left">{1}</{0}>'.format
        rows = (cell("th", escape(n)) + cell("td", escape(t)) for n, t in self._facts().items())
        title = escape(f"xguard.Model {self.kind} {self.hash[:12]}")
        return f"<table><caption>{title}</caption><tr>{'</tr><tr>'.join(rows)}</tr></table>"
