"""How much of a provider's start each model is charged. Pure.

A process starts a provider once, for all its models, so those that move to it share that cost. One that the program
names is started in any case, to learn what its sessions would tell the program.
"""

from collections.abc import Callable, Collection, Mapping, Sequence

Shares = Mapping[str, float]  # by provider


def lowest_shares(providers: Collection[str], own: Sequence[str]) -> Shares:
    """`own` has each model's provider in the program as it is."""
    return {provider: 0 if provider in own else 1 / len(own) for provider in providers}


def settled(shares: Shares, choose: Callable[[Shares], Sequence[str]]) -> Shares:
    """Raises the shares until they fit the providers that `choose` picks for the models at those shares."""
    while True:
        chosen, corrected = choose(shares), dict(shares)
        for provider, share in shares.items():
            if share:
                corrected[provider] = max(share, 1 / max(1, chosen.count(provider)))
        if corrected == shares:
            return shares
        shares = corrected
