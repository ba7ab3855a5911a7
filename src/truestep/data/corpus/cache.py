"""A corpus is tokenised once, as a stream, into files that every later run maps into memory.

A cache folder holds `tokens`, those of all documents without special ones; `documents`, where each begins and the
last ends; and `empty`, how many were left out. None depends on the objective or the length of a sequence.
"""

import copy
import hashlib
import itertools
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn

from truestep.core.cache import CORPORA, cache_folder, cached
from truestep.core.errors import InputError
from truestep.core.messages import say
from truestep.data.corpus.documents import Document, Documents

FORMAT_VERSION = 1
TOKEN, OFFSET = np.uint32, np.int64
BATCH_CHARACTERS = 1 << 18
SEAM_TOKENS = 256  # What follows a piece of text can change its last tokens, but not this many of them.
LONGEST_RUN = 1_000_000  # Characters without a seam, after which a text is refused.


def tokenised(documents: Documents, tokenizer: Any) -> Path:
    """The cache folder for these documents under this tokenizer, filled now unless it already is."""
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise InputError("a corpus needs a model with a fast tokenizer, one that can be saved as tokenizer.json.")
    # The plain tokenizer skips transformers' work for each call, and a copy can drop a saved truncation rule.
    plain = copy.deepcopy(tokenizer.backend_tokenizer)
    plain.no_truncation()
    plain.no_padding()
    key = hashlib.sha256(f"{FORMAT_VERSION} {documents.digest()} {plain.to_str()}".encode())
    folder = cache_folder() / CORPORA / key.hexdigest()[:32]
    if folder.exists():
        say(f"{documents.name}: reusing its tokens from {folder}")
    return cached(folder, lambda partial: _write(documents, plain, partial))


def encode_in_pieces(document: Document, plain: Any) -> Iterator[list[int]]:
    """The tokens that the whole text would get, from a window that slides over it.

    Each window holds back its last tokens, and the next one starts well before those. The window moves only if
    starting there gives the same tokens, so nothing is assumed about spaces, line breaks or the kind of tokenizer.
    """
    window, done = "", 0
    for piece in document.pieces:
        if len(window) > LONGEST_RUN:
            raise InputError(
                f"{document.place}: over {LONGEST_RUN:,} characters in a row form one word or repeat one character, "
                "which leaves no place to cut. Remove them."
            )
        window += piece
        encoding = plain.encode(window, add_special_tokens=False)
        ids = encoding.ids
        if len(ids) < done + 2 * SEAM_TOKENS:
            continue
        tail = window[encoding.token_to_chars(len(ids) - 2 * SEAM_TOKENS)[0] :]
        again = plain.encode(tail, add_special_tokens=False).ids
        if again[-SEAM_TOKENS:] == ids[-SEAM_TOKENS:]:
            yield ids[done:-SEAM_TOKENS]
            window, done = tail, len(again) - SEAM_TOKENS
    yield plain.encode(window, add_special_tokens=False).ids[done:]


def _encode(documents: Iterable[Document], plain: Any) -> Iterator[Iterable[list[int]]]:
    """Each document's tokens, in runs. Short documents go in batches, which the tokenizer spreads over the cores."""
    batch: list[str] = []
    size = 0

    def flush() -> list[list[list[int]]]:
        nonlocal batch, size
        encodings, batch, size = plain.encode_batch_fast(batch, add_special_tokens=False), [], 0
        return [[encoding.ids] for encoding in encodings]

    for document in documents:
        opening = list(itertools.islice(document.pieces, 2))
        if len(opening) > 1:
            yield from flush()
            yield encode_in_pieces(document._replace(pieces=itertools.chain(opening, document.pieces)), plain)
            continue
        text = "".join(opening)
        batch.append("" if text.isspace() else text)
        size += len(text) + 20  # Even an empty text's encoding takes memory.
        if size > BATCH_CHARACTERS:
            yield from flush()
    yield from flush()


def _with_progress(documents: Documents) -> Generator[Document, None, None]:
    columns = ("Tokenising", BarColumn(), DownloadColumn(), TimeRemainingColumn())
    console = Console(stderr=True)
    if not console.is_terminal:
        say(f"Tokenising {documents.name}.")
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
        bar = progress.add_task("", total=documents.size)

        def counted(piece: str) -> str:
            progress.advance(bar, len(piece))
            return piece

        for document in documents:
            yield document._replace(pieces=map(counted, document.pieces))


def _write(documents: Documents, plain: Any, folder: Path) -> None:
    total = empty = 0
    with (
        (folder / "tokens").open("wb") as tokens,
        (folder / "documents").open("wb") as starts,
        closing(_with_progress(documents)) as shown,
    ):
        starts.write(OFFSET(0).tobytes())
        for runs in _encode(shown, plain):
            start = total
            for ids in runs:
                tokens.write(np.array(ids, dtype=TOKEN).tobytes())
                total += len(ids)
            if total > start:
                starts.write(OFFSET(total).tobytes())
            else:
                empty += 1
    if not total:
        raise InputError(f"{documents.name} holds no text.")
    (folder / "empty").write_text(str(empty))
