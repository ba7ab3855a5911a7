"""Column names that tell what a column is for, as `cells.name_key` reduces them."""

import re

PAIRS = [
    ("sentence1", "sentence2"),
    ("sentencea", "sentenceb"),
    ("sent1", "sent2"),
    ("text1", "text2"),
    ("texta", "textb"),
    ("text", "textpair"),
    ("question1", "question2"),
    ("1string", "2string"),
    ("premise", "hypothesis"),
    ("question", "sentence"),
    ("question", "passage"),
    ("query", "passage"),
    ("query", "document"),
    ("claim", "evidence"),
]


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


TEXT = _names("text sentence")
LIKELY_TEXT = _names(
    "review comment message body content description tweet utterance document question query input prompt feedback"
)
TITLE = _names("title subject headline heading summary")
LABEL = ("goldlabel", "label", "labels", "target", "class")
ANSWER = ("answerkey", "answeridx", "answerindex", "correctanswer", "correct", "answer", "gold")
SCORE = _names("score rating similarity relatedness price value")
MANY_LABELS = _names("labels tags categories classes topics emotions genres")
LIKELY_LABEL = SCORE | MANY_LABELS | _names("category intent sentiment topic emotion tag stars y quality isduplicate")
LIKELY_LABEL |= set(ANSWER)
WEAK_LABEL = _names("price value tag tags")  # As often a detail of the row as the thing to predict.
OTHER_TARGETS = _names("output response completion answer assistant chosen messages conversations nertags")
SIDES = ("chosen", "rejected")
SIDE_WORDS = (
    ("chosen", "preferred", "accepted", "better", "winning", "winner", "good"),
    ("rejected", "nonpreferred", "dispreferred", "notpreferred", "unpreferred", "worse", "losing", "loser", "bad"),
)
# A list in such a column is several answers. In any other it is one.
SEVERAL_ANSWERS = ("outputs", "responses", "completions", "solutions", "answers", "answerstext", "replies")
SEVERAL_TARGETS = ("targets", "references", "summaries", "translations", *SEVERAL_ANSWERS)
CHOICE_LIST = _names("choices options endings candidates alternatives")
CHOICE = re.compile(r"(choice|option|opt|ending|answer|alternative|sol)(\d+|[a-j])")
QUESTION = ("context", "passage", "ctx", "premise", "sent1", "sent2", "goal", "question", "stem", "questionstem")

# This one is matched against the name as it is written, since "paid" and "valid" are not identifiers.
IDENTIFIER = re.compile(
    r"(?i:(^|[\W_])(id|idx|index|uid|uuid|guid)\d?$|^unnamed: \d+$|^(#|no\.?|nr\.?|row)$)|[a-z]I[Dd]$"
)

KNOWN = (
    TEXT
    | LIKELY_TEXT
    | LIKELY_LABEL
    | CHOICE_LIST
    | {*LABEL, "id", "idx", "index", "tokens", "words", "instruction", "messages", "conversations"}
    | {name for pair in PAIRS for name in pair}
)
