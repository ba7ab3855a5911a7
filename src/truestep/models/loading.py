"""Models and tokenizers from the hub or a folder. No code from them is run, and no pickle is opened unasked."""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
import transformers

from truestep.core.cache import cache_folder
from truestep.core.errors import InputError, require
from truestep.core.examples import Head
from truestep.core.keys import seed_from
from truestep.core.messages import Note, plural, show, warn
from truestep.core.weights import mark_as_stored, widen
from truestep.models.adapter import Adapter, describe_head
from truestep.models.adapter_folder import Base, is_adapter
from truestep.models.architectures import sees_only_pictures, text_model, tower_weights
from truestep.models.compressed import compressed_config, is_compressed_folder
from truestep.models.digests import has_weights, weights_digest
from truestep.models.dropout import rate_names
from truestep.models.embedded import embedded_tokens
from truestep.models.frozen import keep_narrow
from truestep.models.mapped import spilled_to
from truestep.models.optional_files import optional_file
from truestep.models.output_layer import add_outputs, name_outputs, output_layer, renew_output_layer
from truestep.models.quantized import QUANTISING, is_quantized
from truestep.models.saving import PROCESSOR_TEMPLATE, read_schema
from truestep.models.sources import base_of, file_in, locate, read_config_file, reading, tensors_in
from truestep.models.templates import processor_template, read_chat_template
from truestep.models.tower import freeze_towers
from truestep.models.transforms import transform
from truestep.models.weights import read_generation_config, read_model
from truestep.readers.formats.cells import listing
from truestep.runs.folder import RunFolder

BLOCK_LENGTH = 512
UNLIMITED_LENGTH = 8192  # For a model with no limit of its own. Attention's memory may grow with the square of it.
_LIMITS = ("max_position_embeddings", "max_seq_len")
_RESERVED_POSITIONS = 8
_SAFE = {"trust_remote_code": False}


class Pretrained:
    """A model's config and tokenizer, read at once, and its weights, loaded when the task is known."""

    def __init__(self, name: str | os.PathLike[str], chat_template: str | None = None) -> None:
        self.name = locate(name)
        if (run := RunFolder(Path(name))).keeps_replaced_model:
            warn(f"the run in {run.path} is not complete, so this is the model of the run that it is to replace.")
        self.compressed = is_compressed_folder(self.name)
        with reading(self.name, "config"):
            self.is_adapter = is_adapter(self.name)
            self.base = Base.read(self.name) if self.is_adapter else None
            self.config = self._read_config()
            self.saved_schema = read_schema(self.name)
        refuse_unfit(self.config, str(name))
        self.quantize: str | None = None  # What the job asks for.
        self.is_sharded = False  # Whether no process is to hold all of it.
        self.sees_only_pictures = sees_only_pictures(self.config)
        if self.sees_only_pictures:
            require("PIL", "vision")
            with reading(self.name, "processor"):  # It stands where a tokenizer would.
                source = self._holder_of("preprocessor_config.json")
                self.tokenizer = transformers.AutoImageProcessor.from_pretrained(source, **_SAFE)
            return
        with reading(self.name, "tokenizer"):
            source = self._holder_of("tokenizer_config.json")
            self.tokenizer = transformers.AutoTokenizer.from_pretrained(source, config=self.config, **_SAFE)
        # Without its files, a tokenizer loads with its special tokens alone and reads every word as unknown.
        if len(self.tokenizer) <= len(self.tokenizer.get_added_vocab()) + 1:
            raise InputError(f"{name} has no tokenizer files. Save the tokenizer into that folder too.")
        if chat_template is not None:
            self.tokenizer.chat_template = read_chat_template(chat_template)
        elif self.tokenizer.chat_template is None and (template := processor_template(source)):
            self.tokenizer.chat_template = template

    def require_template_known(self) -> None:
        """Refuse to take a model for one without a chat template where only the cache's copy may lack that."""
        of_processor = [PROCESSOR_TEMPLATE] * (self.config.get_text_config() is not self.config)
        for file in ("tokenizer_config.json", "chat_template.jinja", *of_processor):
            if self.tokenizer.chat_template is None:
                optional_file(self.tokenizer.name_or_path, file, matters=True)

    def as_base(self, has_model: bool) -> Base:
        """Describe the model under an adapter that is trained on this one."""
        quantize = self.quantize or (self.base.quantize if self.base else None)
        return Base({}, weights_digest(self._weights_source), quantize, has_model)

    def max_length(self, asked: int | None, flag: str = "--max-length", *, of_target: bool = False) -> int:
        """Return the length asked for if the model can take it, else the model's own limit."""
        if self.sees_only_pictures:
            raise InputError(f"{self.name} reads pictures and no text. Give it a folder or a table of pictures.")
        side = "decoder" if of_target else "encoder"
        config = (getattr(self.config, side, None) or self.config).get_text_config()
        names = (f"max_{side}_position_embeddings", *_LIMITS)
        limit = next(filter(None, (getattr(config, name, None) for name in names)), None)
        if limit is None:
            return asked or UNLIMITED_LENGTH
        if config.model_type in ("roberta", "xlm-roberta", "camembert", "mpnet", "longformer"):
            limit -= config.pad_token_id + 1  # Their positions start after the padding token's id.
        if asked is not None and asked > limit:
            raise InputError(f"{flag} {asked} is more than the {limit} tokens that {self.name} can take.")
        # Just below the limit, the tokenizer's length tells of such an offset. Far below, it is only a habit.
        usual = self.tokenizer.model_max_length
        return asked or (usual if limit - _RESERVED_POSITIONS <= usual < limit else limit)

    def block_length(self, asked: int | None) -> int:
        """Choose the length of the sequences that a corpus is divided into. A short one loses no text."""
        length = self.max_length(asked)
        return asked or min(BLOCK_LENGTH, length, self.tokenizer.model_max_length)

    def refuse_encoder_decoder(self, reason: str) -> None:
        if getattr(self.config, "is_encoder_decoder", False):
            raise InputError(f"{self.name} is an encoder-decoder, {reason}.")

    def read_json(self, file: str, *, matters: bool = False) -> Any:
        """Read a small file among the model's, or None if it has none. `matters` is as for `optional_file`."""
        with reading(self.name, f"file {file}"):
            path = optional_file(self._holder_of(file), file, matters=matters)
            return json.loads(path.read_bytes()) if path else None

    def read_weights(self, folder: str) -> dict[str, torch.Tensor]:
        """Read the weights in one of the model's subfolders."""
        with reading(self.name, f"weights in {folder}"):
            return {
                name: tensor.clone()
                for name, tensor in tensors_in(file_in(self._holder_of(f"{folder}/config.json"), folder))
            }

    def _holder_of(self, file: str) -> str:
        """Find where a file would be. peft's adapters leave most to their base."""
        is_own = not self.is_adapter or self.base or optional_file(self.name, file)
        return self.name if is_own else base_of(self.name)

    @property
    def _weights_source(self) -> str:
        return base_of(self.name) if self.is_adapter else self.name

    def load(
        self,
        head: Head,
        outputs: Sequence[str] = (),
        *,
        seed: int = 0,
        dropout: float | None = None,
        from_scratch: bool = False,
        renew_head: bool = False,
        added: int = 0,
        seeing: Literal["connector", "tower"] | None = None,
    ) -> "Loaded":
        """Load the model with this head. One that it has is kept if its shape fits, unless `renew_head` is given.

        The last `added` outputs are new ones, which that head gains. `seeing` is how far towards a picture it trains.
        Large matrices stay in their files, and in their stored type, until a strategy places those that train.
        """
        config = self._config_for(head, outputs[: len(outputs) - added], dropout)
        spilling = spilled_to(cache_folder()) if self.is_sharded else nullcontext()
        with torch.random.fork_rng([]), reading(self.name, "weights"), spilling:
            torch.default_generator.manual_seed(seed_from(seed, "weights"))
            model, new = self._load_weights(head, config, from_scratch)
            notes, adapter = _quantised(model, self.quantize), None
            if self.is_adapter and not from_scratch:
                unpacks = not is_quantized(model)
                new -= (adapter := self._adapter_for(model)).merge_into(model, unpacks=unpacks)
            if renew_head:
                new |= renew_output_layer(model)
            if added:
                add_outputs(model, outputs)
            notes += keep_narrow(model)
            head.complete(model, self)
        if not from_scratch:
            notes += self._describe_new(model, head, new, outputs[len(outputs) - added :])
        if towers := tower_weights(model):
            notes += freeze_towers(model, towers, seeing)
        elif config.get_text_config() is not config and text_model(model) is model and not head.encoder_decoder:
            alone = f"{self.name} is its text part alone, and is saved without its other towers"
            notes.append(Note(f"as {head.description}, {alone}.", "warning"))
        self.ensure_padding_token(model, head)
        return Loaded(model, frozenset(new), added, notes, adapter)

    def ensure_padding_token(self, model: Any, head: Head) -> None:
        """Give the config and the tokenizer one padding token, by which stock decoders find a text's last token."""
        config, tokenizer = model.config.get_text_config(), self.tokenizer
        own = getattr(config, "pad_token_id", None)
        if self.sees_only_pictures or not (head.pooled or head.bare) or (own is not None and _is_encoder(config)):
            return
        # Where it can, the tokenizer gives way, which leaves the model computing what it did.
        special = [token for token in tokenizer.all_special_ids if token < embedded_tokens(model)]
        known = (token for token in (own, tokenizer.pad_token_id, tokenizer.eos_token_id) if token in special)
        if (padding := next(known, None)) is not None:
            config.pad_token_id, tokenizer.pad_token = padding, tokenizer.convert_ids_to_tokens(padding)
        tokenizer.padding_side = "right"  # On the left, it would shift the positions of a model such as GPT-2.

    def load_trained(self, head: Head, *, narrow: bool = False) -> Any:
        """Load the model as it was saved, for inference. None of its weights may be missing.

        It is in fp32, unless it is to stay `narrow`, comes quantised, or is an adapter on a model that may be large.
        """
        with reading(self.name, "weights"):
            model, new = self._load_weights(head, self._read_config(), from_scratch=False)
            show(_quantised(model, self.quantize))
            adapter = self._adapter_for(model) if self.is_adapter else None
            if adapter and not adapter.can_be_stacked:
                new -= adapter.merge_into(model, unpacks=True)
            if adapter and adapter.can_be_stacked:
                show(keep_narrow(model))
                new -= adapter.add_to(model)
            elif narrow or is_quantized(model):
                show(keep_narrow(model))
            else:
                widen([*model.parameters(), *model.buffers()])
            head.complete(model, self)
        if new := {name for name in new if not (head.bare and "pooler" in name)}:  # Only a head would read that.
            raise InputError(f"{self.name} has no trained {min(new)}, as {head.description} needs. Fine-tune it first.")
        return model.eval()

    def _adapter_for(self, model: Any) -> Adapter:
        """Read the adapter, and make the model the one that it was trained on."""
        if self.base and not has_weights(source := base_of(self.name), self.base.checksum):
            raise InputError(f"{source} has other weights than when the adapter in {self.name} was trained on it.")
        show(_quantised(model, self.base.quantize if self.base else None))
        read_generation_config(model, self.name)
        return Adapter(self.name, model)

    def _read_config(self) -> Any:
        if self.compressed:
            return compressed_config(self.name)
        if not self.is_adapter:
            return transformers.AutoConfig.from_pretrained(self.name, **_SAFE)
        values = read_config_file(self.name)
        config = transformers.CONFIG_MAPPING[values["model_type"]].from_dict(values)
        if self.base is None:
            describe_head(config, self.name)
        return config

    def _config_for(self, head: Head, outputs: Sequence[str], dropout: float | None) -> Any:
        with reading(self.name, "config"):
            config = self._read_config()
        if not (head.vocabulary or head.bare):
            name_outputs(config, outputs)
            config.problem_type = head.problem_type
        if dropout is not None:
            for part in filter(None, (config, getattr(config, "encoder", None))):
                for name in rate_names(text := part.get_text_config()):
                    setattr(text, name, dropout)
        return config

    def _load_weights(self, head: Head, config: Any, from_scratch: bool) -> tuple[Any, set[str]]:
        if not head.encoder_decoder:
            self.refuse_encoder_decoder(
                f"which truestep does not run as {head.description}. "
                "`finetune --task seq2seq` teaches it to write each row's answer"
            )
        auto = getattr(transformers, head.auto_class)
        if head.causal and type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
            auto = transformers.AutoModelForImageTextToText  # The causal class may hold the text part alone.
        if type(config) not in auto._model_mapping or (head.causal and _is_encoder(config)):
            raise InputError(
                f"{self.name} is a {config.model_type} model, which cannot be {head.description}. Choose another model."
            )
        if from_scratch:
            vars(config).pop("quantization_config", None)
            model = auto.from_config(config, dtype=torch.float32, **_SAFE)
            mark_as_stored(model.parameters())
            return model, set()
        return read_model(self._weights_source, auto, config)

    def _describe_new(self, model: Any, head: Head, new: set[str], added: Sequence[str]) -> Iterator[Note]:
        prefix = f"{model.base_model_prefix}."
        if body := sorted(name for name in new if name.startswith(prefix) and "pooler" not in name):
            lack = f"{self.name} lacks {len(body)} of the model's own weights, such as {body[0]}"
            yield Note(f"{lack}; they start at random.", "warning")
        elif head.vocabulary and new:
            yield Note(f"{self.name} has no language-model head; it starts at random.", "warning")
        elif added and not new:
            gains = plural(len(added), "class", "classes")
            yield Note(f"Keeping the model's head, which gains {gains}: {listing(added)}.")
        elif not (head.vocabulary or head.bare or new):
            yield Note("Keeping the model's head, which fits the task and the labels.")


@dataclass(frozen=True)
class Loaded:
    model: Any
    new: frozenset[str]  # The weights that start at random.
    added: int = 0  # The outputs that a trained head has gained, which are its last.
    notes: Sequence[Note] = ()
    adapter: Adapter | None = None  # That is merged into it.

    def start_outputs_at(self, bias: np.ndarray) -> None:
        """Set the bias of a new output layer. A trained one stays as it is, and a decoder's has none."""
        name, layer = output_layer(self.model)
        if f"{name}.bias" in self.new:
            layer.bias.data.copy_(torch.from_numpy(bias))


def _quantised(model: Any, how: str | None) -> list[Note]:
    return transform(model, QUANTISING) if how and not is_quantized(model) else []


def refuse_unfit(config: Any, name: str) -> None:
    is_for_text = type(config) in transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING
    if getattr(config, "is_encoder_decoder", False) and not is_for_text:
        raise InputError(f"{name} is an encoder-decoder whose input or output is not text. Choose another model.")
    if config.model_type == "xlnet":
        raise InputError(f"{name} is an XLNet, which needs padding on the left. truestep pads on the right.")


def _is_encoder(config: Any) -> bool:
    attends_backwards = getattr(config, "is_decoder", False) or getattr(config, "causal", False)
    return type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not attends_backwards
