"""A prior for the codes of an autoencoder, as a prior on the grid."""

from collections.abc import Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from xguard.priors.autoencoder import Codec
from xguard.priors.corrected import BuiltOnGaussian
from xguard.priors.covariance import Covariance, Normal
from xguard.priors.feed import Feed
from xguard.priors.frames import Frames, pieces
from xguard.priors.gaussian import GaussianPrior, Layout
from xguard.priors.prior import Guide, Prior


class LatentPrior(BuiltOnGaussian):
    """The next frame is decode(z) + e, where `inner` draws z, and e ~ N(0, `lost`).

    e is what the autoencoder loses, without which the ensemble would be too sure of itself. The
    history is encoded at every step, so whatever revises frames on the grid also revises it.
    """

    def __init__(
        self, base: GaussianPrior, codec: Codec, inner: Prior, lost: Covariance, pace: Tensor
    ) -> None:
        super().__init__(base)
        self.codec, self.inner, self.lost, self.pace = codec, inner, lost, nn.Buffer(pace)
        self.kind, self.order = inner.kind, max(base.order, inner.order)
        self.memory = max(base.memory, inner.memory)

    def _encoded(self, history: Tensor, phase: Tensor) -> Tensor:
        backs = range(-self.inner.order, 0)
        codes = [self.codec.encode(history[:, k], phase + k * self.pace) for k in backs]
        return self.inner.climatology.encode(torch.stack(codes, 1).flatten(2), phase[:1])

    def _decoded(self, codes: Tensor, phase: Tensor) -> Tensor:
        codes = self.inner.climatology.decode(codes, phase[:1]).float()
        return self.codec.decode(codes.unflatten(1, (-1, *self.inner.geometry.shape)), phase)

    def mean(self, history: Tensor, phase: Tensor) -> Tensor:
        return self._decoded(self.inner.mean(self._encoded(history, phase), phase), phase)

    def draw(
        self, history: Tensor, phase: Tensor, normal: Normal, guide: Guide | None = None
    ) -> Tensor:
        def decode(codes: Tensor) -> Tensor:
            return self._decoded(codes, phase)

        within = guide and guide.through(decode, self.inner.covariance, self.lost)
        codes = self.inner.draw(self._encoded(history, phase), phase, normal, within)
        frame = decode(codes) + self.lost.sample(normal)
        return guide.under(self.lost)(frame, 1.0) if guide else frame

    def start(self, phase: Tensor, normal: Normal, last: Tensor | None = None) -> Tensor:
        codes = self.inner.start(phase, normal)
        frames = [self._decoded(z, phase) + self.lost.sample(normal) for z in codes.unbind(1)]
        history = torch.stack([frames[0]] * (self.order - len(frames)) + frames, 1)
        if last is None:
            return history
        return history + (last - history[:, -1]).nan_to_num()[:, None]


class EncodedRecord:
    """The codes of a `feed`'s record."""

    def __init__(self, feed: Feed, codec: Codec) -> None:
        self.feed, self.codec, self.block_lengths = feed, codec, feed.record.block_lengths
        first = feed.training()
        codes = self._encode(first.values[:2], first.phase[:2])
        self.shape = codes.shape[2], codes.shape[3]
        # Its frames are read on the grid, so they count as large as they are there.
        self.state_size = feed.record.state_size

    def _encode(self, states: Tensor, phase: Tensor) -> Tensor:
        return self.codec.encode(states.to(self.feed.device), phase.to(self.feed.device)).cpu()

    def read(self, blocks: Sequence[int]) -> Frames:
        frames = self.feed.read(blocks)
        rows = pieces(torch.arange(len(frames)), 8 * self.state_size)
        codes = torch.cat([self._encode(frames.values[r], frames.phase[r]) for r in rows])
        return frames.replacing(values=codes.flatten(1), seen=None)

    def layout(self, fine: Layout) -> Layout:
        """The cycles stay with the grid's climate."""

        def pooled(fields: Tensor) -> Tensor:
            return F.adaptive_avg_pool2d(fields.unflatten(1, fine.shape), self.shape).flatten(1)

        return replace(
            fine,
            shape=self.shape,
            periodic=self.codec.periodic,
            points=pooled(fine.points.T).T.contiguous(),
            annual=False,
            daily=0,
            limits=(),
            static=None if fine.static is None else pooled(fine.static.nan_to_num()),
        )
