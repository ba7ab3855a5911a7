"""The settings of the commands that take a saved model."""

from dataclasses import dataclass

from truestep.core.settings import Settings, setting


@dataclass(frozen=True, kw_only=True)
class LengthSettings(Settings):
    """What `evaluate` reads of a row."""

    title = "data"

    max_length: int | None = setting(
        None, "Tokens kept of each text: the length that the model was saved with, or else its limit.", at_least=2
    )
    max_target_length: int | None = setting(None, "The same for an encoder-decoder's targets.", at_least=2)


@dataclass(frozen=True, kw_only=True)
class BenchSettings(Settings):
    title = "measurement"

    batch_size: int = setting(1, "Texts in a batch.", at_least=1)
    length: int | None = setting(None, "Tokens in a text: 128 if not given, or the most that all can take.", at_least=2)
    threads: int | None = setting(None, "CPU threads; all cores if not given.", at_least=1)
    device: str = setting("auto", "cpu, cuda, cuda:N or mps. ONNX folders run on the CPU.")
