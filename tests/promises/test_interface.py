import re

from tests.promises.interface import facts, listed


def only_gains_defaults(promise, fact):
    """Whether `fact` is the promised signature with more parameters at its end, which no call needs to give."""
    head, _, tail = promise.rpartition(")")
    return bool(head and re.fullmatch(rf"{re.escape(head)}(, \*|, \w+=[^,]+)+\){re.escape(tail)}", fact))


def test_a_signature_may_gain_only_parameters_with_defaults():
    kept = {"f(a, b=1)": True, "f(a, *, b=None)": True, "f(a, b)": False, "f(ab=1)": False, "f(b=1, a=2)": False}
    assert {fact: only_gains_defaults("f(a)", fact) for fact in kept} == kept


def test_the_public_interface_is_the_listed_one():
    now, promised = facts(), listed()
    broken = [promise for promise in promised - now if not any(only_gains_defaults(promise, fact) for fact in now)]
    assert not broken, "Users' programs need these:\n" + "\n".join(sorted(broken))
    advice = "These are new. If they are meant to be public, run `python -m tests.promises.interface`:\n"
    assert not now - promised, advice + "\n".join(sorted(now - promised))
