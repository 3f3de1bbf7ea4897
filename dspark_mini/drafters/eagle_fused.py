"""Eagle3's frozen layer on the CPU's kernels. Importing this needs Numba."""

from torch import Tensor

from dspark_mini.drafters.eagle import EagleLayer
from dspark_mini.model.kernels.layer import FusedLayer, on_arrays
from dspark_mini.model.kernels.simd import as_array
from dspark_mini.model.layer import Attend, Rotation


class FusedEagleLayer(FusedLayer, EagleLayer):
    """A frozen :class:`.EagleLayer`: the same steps, on kernels."""

    def advance(
        self, state: Tensor, embedded: Tensor, rotation: Rotation, attend: Attend
    ) -> Tensor:
        """The state ``[..., D]`` one position on."""
        if not self._takes(state, rotation):
            return super().advance(state, embedded, rotation, attend)
        heads = self._heads(as_array(self.join(state, embedded)), rotation)
        return self._update(as_array(state), on_arrays(attend)(*heads))
