"""Generates `__getitem__` bodies, pure and impure, from a seed."""

import random

INDEX_EXPRESSIONS = ["i"] * 9 + [
    "i + 3",
    "i // 2",
    "i % 7",
    "-i",
    "i - 5",
    "i * 2",
    "self.labels[i]",
    "self.ints[i]",
    "int(i)",
]
NUMERIC_COLUMNS = [
    "floats",
    "doubles",
    "fortran",
    "cube",
    "labels",
    "shorts",
    "tokens",
    "flags",
    "with_nan",
    "with_overflow",
    "tensor",
    "longs",
]
READ_TEMPLATES = [
    *(
        f"self.{name}[@]"
        for name in [*NUMERIC_COLUMNS * 2, "ints", "reals", "lists", "mixed", "ragged", "names"]
    ),
    *(f"self.{name}[i : i + self.width]" for name in [*NUMERIC_COLUMNS, "ints"]),
    *(
        f"self.{name}[@, {key}]"
        for name in ("floats", "tensor")
        for key in ("0", "1:4", ":-1", "[0, 2]", "None")
    ),
    *("self.records[@]['x']", "self.records[@]", "self.fields['label'][@]", "@", "self.doubles[@:]"),
    *("self.frame.iloc[@]['a']", "self.frame.iloc[@, 2]", "self.frame.loc[@, 'd']", "self.frame.c[@]"),
    *("self.numbers.iloc[@].values", "self.numbers.values[@]", "self.numbers.iloc[@]['c']"),
    *(
        "self.frame.iloc[@][self.inputs].to_numpy(dtype=np.float32)",
        "self.numbers.iloc[i : i + 3].to_numpy()",
    ),
]
OPERATION_TEMPLATES = [
    *(
        f"torch.tensor(#{dtype})"
        for dtype in ("", "", ", dtype=torch.float32", ", dtype=torch.long", ", dtype=torch.uint8")
    ),
    *(f"np.array(#{dtype})" for dtype in ("", ", dtype=np.float32", ", dtype=np.int32", ", dtype=bool")),
    *(f"np.asarray(#).astype(np.{dtype})" for dtype in ("int64", "float32", "float16", "uint8", "int8")),
    *(
        f"torch.as_tensor(#).{call}"
        for call in ("float()", "long()", "half()", "unsqueeze(0)", "view(-1)", "flip(0)")
    ),
    *(
        f"np.asarray(#){call}"
        for call in (".reshape(-1)", ".T", "[None]", "[::-1].copy()", "[..., 0]", ".tolist()")
    ),
    *(
        f"(# {operator_symbol} {other})"
        for operator_symbol in ("+", "-", "*", "/", "//", "%", ">", "==")
        for other in ("3", "0.1", "$")
    ),
    *(
        "(1 - #)",
        "(2 / #)",
        "(# * 2**61)",
        "(# * self.scale)",
        "(-#)",
        "abs(#)",
        "self.double_value(#)",
        "(# / 255.0)",
    ),
    *(
        "int(#)",
        "float(#)",
        "bool(#)",
        "np.float32(#)",
        "#[0]",
        "#[1:]",
        "#.item()",
        "len(#)",
        "#.sum()",
        "#[::-1]",
    ),
    *(
        "torch.from_numpy(#)",
        "torch.FloatTensor([#])",
        "torch.LongTensor([#, $])",
        "np.stack([#, $])",
        "[#, $]",
    ),
    *(
        "torch.cat([torch.as_tensor(#), torch.as_tensor($)])",
        "(# if self.mode == 'train' else $)",
        "max(#, 3)",
    ),
    *(
        "(# if self.labels[i] > 1 else $)",
        "(# if self.labels[i] < 99 else $)",
        "(self.transform(#) if self.transform else #)",
    ),
]
IMPURE_STATEMENTS = [
    "self.calls += 1",
    "self.log.append(i)",
    "self.floats[i] += 1",
    "row = self.doubles[i]; row *= 2",
    "self.tensor[i].mul_(2)",
    "self.lists[i].append(self.lists[i].pop(0))",
    "self.records[i]['y'] = 0",
    "a = (a, random.random())",
    "a = (a, np.random.rand(2))",
    "a = (a, torch.rand(2))",
    "assert self.labels[i] != 8 or i < 300",
]
RETURN_EXPRESSIONS = [
    "a",
    "a, b",
    "[a, (b, 1, 'text')]",
    "{'a': a, 'b': b}",
    "{k: v for k, v in zip('ab', (a, b))}",
]


def generate_expression(rng, depth):
    if not depth:
        return rng.choice(READ_TEMPLATES).replace("@", rng.choice(INDEX_EXPRESSIONS))
    template = rng.choice(OPERATION_TEMPLATES)
    return template.replace("$", generate_expression(rng, 0)).replace(
        "#", f"({generate_expression(rng, depth - 1)})"
    )


def generate_body(seed):
    rng = random.Random(seed)
    lines = [f"{name} = {generate_expression(rng, rng.choice([0, 1, 1, 2, 3]))}" for name in "ab"]
    if is_impure := rng.random() < 0.2:
        lines.append(rng.choice(IMPURE_STATEMENTS))
    return "\n".join(
        [*lines, f"return {rng.choice(RETURN_EXPRESSIONS)}"]
    ), is_impure and "assert" not in lines[-1]
