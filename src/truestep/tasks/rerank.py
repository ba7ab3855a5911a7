"""A reranker, or cross-encoder: one score for a query and a passage that it reads together.

An example is one pair, and its loss the binary cross-entropy against its grade. The scores go by whole queries.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from truestep.core.errors import InputError
from truestep.core.examples import Example, Record, Schema, Usage
from truestep.core.messages import Note
from truestep.core.texts import digest
from truestep.data.tokens.tokenise import tokenise
from truestep.readers.layouts.relevance import Judgement
from truestep.readers.rerank import RerankReader
from truestep.tasks.hints import Pretrained, Tensor
from truestep.tasks.parts.encoder import Encoder, Encodings
from truestep.tasks.parts.head import SequenceHead
from truestep.tasks.parts.loss import Loss, Scores, kl_divergence
from truestep.tasks.parts.predictor import Prediction, RowPredictor
from truestep.tasks.parts.schedule import Schedule
from truestep.tasks.parts.scorer import Outcome, Run
from truestep.tasks.parts.searcher import Hit, Query, Searcher
from truestep.tasks.search.best import MARGIN
from truestep.tasks.search.bm25 import shortlist
from truestep.tasks.search.ranking import QueryScorer, Ranked, Ranking, scores_of
from truestep.tasks.task import Task

_SHORTLIST = 20  # Passages that BM25 finds for the model to read.
_ACTIVATIONS = {False: "torch.nn.modules.linear.Identity", True: "torch.nn.modules.activation.Sigmoid"}


@dataclass(frozen=True)
class Judged:
    query: str
    judgement: Judgement


class PairEncoder(Encoder):
    def fitted(self, pretrained: Pretrained, max_length: int | None, train: Sequence[Record] = ()) -> Schema:
        """Note whether sentence-transformers gives this model's scores through a sigmoid, as it does unless told."""
        own, config = pretrained.read_json("config_sentence_transformers.json") or {}, pretrained.config
        is_cross_encoder = own.get("model_type") == "CrossEncoder"
        if is_cross_encoder and own.get("prompts", {}).get(own.get("default_prompt_name")):
            raise InputError(f"{pretrained.name} puts a prompt before its queries, which truestep cannot follow.")
        named = own.get("activation_fn") or getattr(config, "sentence_transformers", {}).get("activation_fn")
        named = named or getattr(config, "sbert_ce_default_activation_function", None) or "Sigmoid"
        options = self.schema.options | {"sigmoid": named.endswith("Sigmoid")}
        return replace(super().fitted(pretrained, max_length), options=options)

    def encode(self, records: Sequence[Record], notes: list[Note]) -> Encodings:
        pairs = ((one.texts[0], one.target.passage if one.target else one.details) for one in records)
        encoded = tokenise(pairs, self.tokenizer, self.schema.max_length)
        for row, (record, (tokens, cut)) in enumerate(zip(records, encoded, strict=True)):
            yield Example(row, (tokens,), record.target and Judged(record.texts[0], record.target)), cut


class ScoreHead(SequenceHead):
    def set_up(self, model: Any) -> Iterable[Note]:
        model.config.sentence_transformers = {"activation_fn": _ACTIVATIONS[self.schema.options["sigmoid"]]}
        return ()


class GradeLoss(Loss):
    def targets(self, examples: Sequence[Example]) -> NDArray[Any]:
        return np.array([example.target.judgement.grade for example in examples], dtype=np.float32)

    def losses(self, logits: Tensor, targets: Tensor) -> Tensor:
        import torch.nn.functional as F

        return F.binary_cross_entropy_with_logits(logits[:, 0], targets, reduction="none")


class RerankScorer(QueryScorer):
    names = ("ndcg_at_10", "mrr", "map", "recall_at_1")

    def collect(self, outcomes: Sequence[Outcome], run: Run) -> list[Ranked]:
        """Rank each query's passages, if it has a better and a worse one. A corpus adds some to each."""
        by_query: dict[str, dict[str, tuple[Judgement, float]]] = defaultdict(dict)
        places: dict[str, int] = {}
        for place, (scores, target) in enumerate(outcomes):
            places.setdefault(target.query, place)
            own, judgement = by_query[target.query], target.judgement
            own[judgement.passage] = max(entry := (judgement, scores[0, 0]), own.get(judgement.passage, entry))
        if self.corpus.items:
            found = self._candidates(by_query)
            for (query, passage), score in zip(found, scores_of(found, run), strict=True):
                by_query[query][passage] = Judgement(passage, 0.0, False), score
        ranked = (_ranked(places[query], *zip(*own.values(), strict=True)) for query, own in by_query.items())
        return list(filter(None, ranked))

    def _candidates(self, by_query: Mapping[str, Iterable[str]]) -> list[tuple[str, str]]:
        own = {digest(text): text for texts in by_query.values() for text in texts}
        places, passages = {key: place for place, key in enumerate(own)}, self.corpus.after(list(own.values()))
        queries = [Query(query, known=[places[digest(text)] for text in texts]) for query, texts in by_query.items()]
        found = zip(by_query, shortlist(queries, passages, _SHORTLIST, self.tokenizer), strict=True)
        return [(query, passages[hit.place]) for query, hits in found for hit in hits]


class ShortlistSearcher(Searcher):
    def judged(self, target: Judged) -> tuple[str, Iterable[tuple[str, bool]]]:
        return target.query, [(target.judgement.passage, target.judgement.is_positive)]

    def search(self, queries: Sequence[Query], passages: Sequence[str], count: int, run: Run | None) -> list[list[Hit]]:
        lists = shortlist(queries, passages, count + _SHORTLIST if run else count, self.tokenizer)
        if run is None:
            return lists
        read = [[*query.positives, *(hit.place for hit in hits)] for query, hits in zip(queries, lists, strict=True)]
        pairs = ((query.text, passages[place]) for query, own in zip(queries, read, strict=True) for place in own)
        chances, found = iter(_sigmoid(scores_of(pairs, run)).tolist()), []
        for query, hits in zip(queries, lists, strict=True):
            ceiling = (1 - MARGIN) * min(islice(chances, len(query.positives)), default=np.inf)
            scored = sorted((Hit(hit.place, next(chances)) for hit in hits), key=lambda hit: -hit.score)
            found.append([hit for hit in scored if hit.score < ceiling][:count])
        return found

    def with_negatives(
        self, targets: Iterable[Judged], mined: Mapping[str, Sequence[str]]
    ) -> Iterator[tuple[int, Record]]:
        left = dict(mined)
        for row, target in enumerate(targets):
            added = (Judgement(passage, 0.0, False) for passage in left.pop(target.query, ()))
            yield from ((row, Record((target.query,), one)) for one in (target.judgement, *added))

    def objection(self, targets: Iterable[Judged]) -> str | None:
        first: dict[str, Judgement] = {}
        for target in targets:
            other = first.setdefault(target.query, target.judgement)
            if other.grade != target.judgement.grade and other.passage != target.judgement.passage:
                return None
        return "no query has both a better and a worse passage, so there is nothing to rank"


class ScorePredictor(RowPredictor):
    def prediction(self, scores: Scores, record: Record) -> Prediction:
        return Prediction(float((_sigmoid(scores) if self.schema.options["sigmoid"] else scores)[0, 0]))


def _ranked(place: int, judgements: Sequence[Judgement], scores: Sequence[float]) -> Ranked | None:
    texts, grades, is_positive = zip(*judgements, strict=True)
    if min(grades) == max(grades):
        return None
    gains = np.array(grades)
    order = np.lexsort((gains, -np.array(scores)))
    # Where all are in the lower half of the scale, the best stand for the positives.
    counted = np.array(is_positive) | (gains == gains.max())
    ranking = Ranking(np.argsort(order) + 1, gains, counted)
    return Ranked(place, ranking, texts[order[counted[order]][0]], texts[order[0]])


def _sigmoid(logits: NDArray[Any]) -> NDArray[np.float64]:
    return np.exp(-np.logaddexp(0, -logits.astype(np.float64)))


def _log_chances(logits: Tensor, _: Tensor) -> Tensor:
    import torch.nn.functional as F

    return F.pad(logits, (1, 0)).log_softmax(-1)


TASK = Task(
    name="rerank",
    reader=RerankReader(published_as="regression"),
    encoder=PairEncoder(),
    head=ScoreHead(outputs=("score",), keeps=("regression",)),
    objective=GradeLoss(),
    divergence=kl_divergence(_log_chances),
    scorer=RerankScorer(),
    searcher=ShortlistSearcher(),
    predictor=ScorePredictor(),
    schedule=Schedule(rate=2e-5),
    usage=Usage(
        "text-ranking",
        sample='("A question", "A passage")',
        library="sentence-transformers",
        library_call="from sentence_transformers import CrossEncoder\n\nmodel = CrossEncoder(MODEL)\n"
        'model.rank("A question", ["A passage", "Another"])',
    ),
)
