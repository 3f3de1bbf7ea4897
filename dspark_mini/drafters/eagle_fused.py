"""Eagle3's frozen layer on the CPU's kernels. Importing this needs Numba."""

from torch import Tensor

from dspark_mini.drafters.eagle import EagleLayer
from dspark_mini.model.kernels.layer import FusedLayer
from dspark_mini.model.layer import Attend, Rotation


class FusedEagleLayer(FusedLayer, EagleLayer):
    """A frozen :class:`.EagleLayer`: the same steps, on kernels."""

    def advance(
        self, state: Tensor, embedded: Tensor, rotation: Rotation, attend: Attend
    ) -> Tensor:
        """The state ``[..., D]`` one position on."""
        return self.run(state, self.join(state, embedded), rotation, attend)
