"""How much of a provider's start each model is charged. Pure.

A process starts a provider once, for all its models. So models that move to it share that cost, and models that
leave it save the cost only if all of them leave.
"""

from collections.abc import Callable, Collection, Mapping, Sequence

Shares = Mapping[str, float]  # by provider


def lowest_shares(providers: Collection[str], own: Sequence[str]) -> Shares:
    """`own` has each model's provider in the program as it is."""
    return {provider: 1 / (own.count(provider) or len(own)) for provider in providers}


def settled(shares: Shares, own: Sequence[str], choose: Callable[[Shares], Sequence[str]]) -> Shares:
    """Corrects the shares until they fit the providers that `choose` picks for the models at those shares."""
    while True:
        chosen, corrected = choose(shares), {}
        for provider, share in shares.items():
            users = chosen.count(provider)
            if provider not in own:
                corrected[provider] = max(share, 1 / max(1, users))
            elif users:
                corrected[provider] = 0.0  # the program starts it before and after
            else:
                corrected[provider] = share
        if corrected == shares:
            return shares
        shares = corrected
