"""What a reply cost, from the price list that ships with genai-prices."""

from datetime import datetime
from decimal import Decimal
from functools import lru_cache

from fsm_agent.machine.facts import Reply


def cost(reply: Reply, at: datetime) -> Decimal | None:
    """US dollars at the list prices of that time, or None if they are unknown. A local model is billed by nobody."""
    if reply.provider == "local":
        return Decimal(0)
    if not (reply.model and reply.provider and (listed := _listed_provider(reply.provider, reply.model))):
        return None
    from genai_prices import Usage, calc_price

    usage = Usage(
        input_tokens=reply.usage.input_tokens,
        output_tokens=reply.usage.output_tokens,
        cache_read_tokens=reply.usage.cache_read_tokens,
        cache_write_tokens=reply.usage.cache_write_tokens,
    )
    try:
        price = calc_price(usage, reply.model, provider_id=listed, genai_request_timestamp=at)
    except ValueError:
        return None  # The server's counts contradict each other.
    # The list has entries with no price for tokens: free for some, and unknown for others.
    return price.total_price if price.model_price.input_mtok is not None else None


@lru_cache(maxsize=256)
def _listed_provider(provider: str, model: str) -> str | None:
    """The list's id for the provider, if it has the model. A miss searches the whole list, so it is kept too."""
    from genai_prices import Usage, calc_price

    try:
        if provider in ("openai", "anthropic"):
            return calc_price(Usage(), model, provider_id=provider).provider.id
        return calc_price(Usage(), model, provider_api_url=f"https://{provider}/").provider.id
    except LookupError:
        return None
