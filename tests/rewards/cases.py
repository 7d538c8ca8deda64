"""Scoring many completions against one answer."""


def wrongly_scored(reward, answer, right=(), wrong=(), **columns):
    texts = [*right, *wrong]
    columns = {name: [value] * len(texts) for name, value in columns.items()}
    scores = reward(completions=texts, answer=[answer] * len(texts), **columns)
    expected = [1] * len(right) + [0] * len(wrong)
    return [text for text, a, b in zip(texts, scores, expected, strict=True) if a != b]


def each(text):
    """The items between `;;`, in which ⏎ is a line end."""
    return [one.strip().replace("⏎", "\n") for one in text.split(";;") if one.strip()]


def boxed(text):
    return [rf"So \boxed{{{one}}}." for one in each(text)]


def tagged(text):
    return [f"<answer>{one}</answer>" for one in each(text)]
