"""A variant's loss against its compute, between the sizes that were trained and beyond them."""

import dataclasses

import numpy as np
from scipy import optimize, special

_STEEPEST = 2.0


@dataclasses.dataclass(frozen=True)
class ScalingCurve:
    """Passes through every measured point. From one to the next it is E + A / compute ** exponent.

    The exponent is fitted to all the points. Two points cannot show a floor, so there E is 0.
    """

    compute: np.ndarray
    loss: np.ndarray
    exponent: float

    @classmethod
    def through(cls, compute: np.ndarray, loss: np.ndarray) -> "ScalingCurve | None":
        """The curve of [sizes] points, or None unless each has more compute and a lower loss."""
        rises = len(compute) > 1 and compute[0] > 0 and (np.diff(compute) > 0).all()
        if not (rises and (np.diff(loss) < 0).all() and loss[-1] > 0):
            return None
        if len(compute) == 2:
            return cls(compute, loss, 0.0)

        def misfit(exponent: float) -> float:
            x = special.boxcox(compute / compute[0], -exponent)
            x, y = x - x.mean(), loss - loss.mean()
            return float(np.sum((y - x * (x @ y) / (x @ x)) ** 2))

        best = optimize.minimize_scalar(misfit, bounds=(0, _STEEPEST), options={"xatol": 1e-7})
        return cls(compute, loss, float(best.x))

    def loss_at(self, compute: np.ndarray) -> np.ndarray:
        """The loss that each amount of compute reaches."""
        y = _extended(self._x(compute), self._x(self.compute), self._y(self.loss))
        return np.exp(y) if len(self.loss) == 2 else y

    def compute_for(self, loss: np.ndarray) -> np.ndarray:
        """The compute that reaches each loss, or NaN for one below the curve's floor."""
        x = _extended(-self._y(loss), -self._y(self.loss), self._x(self.compute))
        found = self.compute[0] * special.inv_boxcox(x, -self.exponent)
        return np.where(np.isfinite(found) & (found > 0), found, np.nan)

    def _x(self, compute: np.ndarray) -> np.ndarray:
        return special.boxcox(compute / self.compute[0], -self.exponent)

    def _y(self, loss: np.ndarray) -> np.ndarray:
        with np.errstate(divide="ignore", invalid="ignore"):
            return np.log(loss) if len(self.loss) == 2 else loss


def _extended(at: np.ndarray, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Linear interpolation whose first and last segments go on for ever."""
    i = np.clip(np.searchsorted(x, at) - 1, 0, len(x) - 2)
    return y[i] + (at - x[i]) * (y[i + 1] - y[i]) / (x[i + 1] - x[i])
