"""The settings of the commands that take a saved model."""

from truestep.core.errors import InputError
from truestep.core.settings import Settings, flag, setting
from truestep.models.settings import GenerationSettings, ModelSettings
from truestep.tasks.settings import RewardSettings
from truestep.tasks.table import TaskColumns


class LengthSettings(Settings, title="data"):
    """What `evaluate` reads of a row."""

    max_length: int | None = setting(
        None, "Tokens kept of each text: the length that the model was saved with, or else its limit.", at_least=2
    )
    max_target_length: int | None = setting(None, "The same for an encoder-decoder's targets.", at_least=2)


class SearchSettings(Settings, title="search"):
    rerank: str | None = setting(None, "A reranker that orders what an embedding model has found.", metavar="MODEL")
    top: int | None = setting(None, "Passages to find for each query: 10, or 20 to rerank.", at_least=1, at_most=10_000)

    @property
    def depth(self) -> int:
        return self.top or (20 if self.rerank else 10)


class BenchSettings(Settings, title="measurement"):
    batch_size: int = setting(1, "Texts in a batch.", at_least=1)
    length: int | None = setting(None, "Tokens in a text: 128 if not given, or the most that all can take.", at_least=2)
    threads: int | None = setting(None, "CPU threads; all cores if not given.", at_least=1)
    device: str = setting("auto", "cpu, cuda, cuda:N or mps. ONNX folders run on the CPU.")


class ScoringSettings(RewardSettings, GenerationSettings):
    """How `evaluate` generates, and how it judges answers under --reward."""

    temperature: float | None = setting(  # type: ignore[assignment]
        None, "Above 0, sample at this temperature: 0 if not given, or 1 with --reward.", at_least=0, at_most=100
    )
    top_p: float = setting(1.0, GenerationSettings.rules("top_p").help, above=0, at_most=1)
    seed: int = setting(0, GenerationSettings.rules("seed").help, at_least=0)
    samples: int | None = setting(None, "With --reward, the answers for each prompt; 8.", at_least=1, at_most=2**16)
    against: str | None = setting(None, "With --reward, another model to compare with.", metavar="MODEL")

    def check(self) -> None:
        for name in ("samples", "against") if not self.reward else ("beams",):
            if getattr(self, name) is not None:
                raise InputError(f"{flag(name)} has no effect {'with' if self.reward else 'without'} --reward.")
        if self.reward and self.temperature == 0 and (self.samples or 1) > 1:
            raise InputError("at --temperature 0 all of a prompt's answers are the same. Leave out --samples.")

    @property
    def generation(self) -> GenerationSettings:
        return GenerationSettings(**self.pick(GenerationSettings))


class EvaluationSettings(SearchSettings, ScoringSettings, LengthSettings, TaskColumns, title="run"):
    mistakes: str | None = setting(
        None, "List the rows with their lines, the least believed label first.", metavar="OUT.csv"
    )
    device: str = setting("auto", "cpu, cuda, cuda:N or mps.")
    allow_pickle: bool = setting(False, ModelSettings.rules("allow_pickle").help)
