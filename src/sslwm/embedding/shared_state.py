"""Fitting, caching and resuming the state that all copies of a model share. It never receives a live set."""

from collections.abc import Callable
from dataclasses import dataclass

from pydantic import BaseModel

from sslwm.embedding.objective import WatermarkObjective, train_objective
from sslwm.training.checkpoints import CheckpointStore, make_checkpoint_name
from sslwm.training.progress import Progress
from sslwm.training.runtime import Runtime


class TensorRecord(BaseModel, frozen=True, arbitrary_types_allowed=True):
    """A typed result that holds tensors and can be saved in a CheckpointStore."""


@dataclass(frozen=True)
class SharedStateFitter:
    """Runs the stages of one fit. A stage that finished before an interruption is not run again.

    Attributes:
        store: Holds the finished state, and the stages' checkpoints until then.
        cache_key: Identifies everything besides `seed` that the state depends on, by its repr.
        seed: Seeds every stage.
        runtime: The processes that take part.
        progress: Where progress is shown.
    """

    store: CheckpointStore
    cache_key: object
    seed: int
    runtime: Runtime
    progress: Progress

    def load_or_fit[State: TensorRecord](
        self, schema: type[State], fit: Callable[[SharedStateFitter], State]
    ) -> State:
        """Return the cached state, or call `fit` with this fitter in every process and cache its result."""
        name = self._get_name("state")
        if cached := self.runtime.run_on_main(lambda: self.store.load(name)):
            self.progress.log_message("Reusing the weights that all copies share.")
            return schema.model_validate(cached)
        state = fit(self)
        self.store.save(name, state.model_dump())
        self.store.delete(self._get_name("calibration"))
        self.store.delete(self._get_name("training"))
        return state

    def calibrate[Result: TensorRecord](self, schema: type[Result], compute: Callable[[], Result]) -> Result:
        """Run the stage that precedes training in the main process. Cache and broadcast its result."""
        name = self._get_name("calibration")
        return self.runtime.run_on_main(lambda: self.store.get_or_compute(name, schema, compute))

    def train(self, objective: WatermarkObjective) -> None:
        """Train `objective` in all processes, from its checkpoint if there is one."""
        train_objective(objective, self.seed, self.progress, self.store, self._get_name("training"))

    def _get_name(self, stage: str) -> str:
        return make_checkpoint_name(stage, (self.cache_key, self.seed))
