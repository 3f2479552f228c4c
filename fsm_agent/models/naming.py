"""From what a user passes as `model` to the model objects."""

from collections.abc import Mapping, Sequence
from typing import Any

from fsm_agent.errors import UsageError
from fsm_agent.models.base import Model
from fsm_agent.models.chat import ChatModel
from fsm_agent.models.claude import AnthropicModel
from fsm_agent.models.clients import Provider
from fsm_agent.models.endpoint import made_by
from fsm_agent.models.local import DEFAULT_REPO, LocalModel
from fsm_agent.models.remote import RemoteModel
from fsm_agent.models.responses import ResponsesModel
from fsm_agent.models.text import TextProtocol


def resolve(
    model: str | Model | Sequence[str | Model],
    *,
    base_url: str | None = None,
    api_key: str | None = None,
    protocol: str = "native",
    settings: Mapping[str, Any] | None = None,
    headers: Mapping[str, str] | None = None,
    client: Any = None,
    text_prompt: str | None = None,
) -> tuple[Model, ...]:
    """The models that `Agent(model, ...)` names, in the order in which they are tried.

    In a list, `base_url`, `api_key`, `headers` and `client` go to one provider: the one that made `client`, else that
    of the first name. `settings` go to every name. A model object has its own.
    """
    if protocol not in ("native", "text"):
        raise UsageError(f"protocol must be 'native' or 'text', not {protocol!r}.")
    if text_prompt is not None and protocol != "text":
        raise UsageError("Prompts(text_protocol=...) needs protocol='text'.")
    entries = list(model) if isinstance(model, list | tuple) else [model]
    if not entries:
        raise UsageError("The list of models is empty.")
    apis = [_api(entry) for entry in entries]
    providers = [api.provider for api in apis if api]
    connection: dict[str, Any] = {"base_url": base_url, "api_key": api_key, "headers": headers, "client": client}
    if not providers and (given := [name for name, value in connection.items() if value is not None]):
        raise UsageError(f"{given[0]} is for a model named on a server. A local model has none, an object its own.")
    if settings and not any(isinstance(entry, str) for entry in entries):
        raise UsageError("A model object has its own settings. Pass them when you build it.")

    models: list[Model] = []
    for entry, api in zip(entries, apis, strict=True):
        if api and isinstance(entry, str):
            own = connection if api.provider is _addressed(providers, client) else {}
            models.append(api(entry.strip().removeprefix(api.prefix), settings=settings, **own))
        elif isinstance(entry, str):
            _, colon, repo = entry.partition(":")
            models.append(LocalModel(repo if colon else DEFAULT_REPO, settings=settings))
        elif isinstance(entry, Model) and not isinstance(entry, type):
            models.append(entry)
        else:
            kind = type(entry).__name__
            raise UsageError(f"model must be a name such as 'openai:NAME', a model object or a list, not {kind}.")
    if text_prompt is not None and any(isinstance(each, TextProtocol) for each in models):
        raise UsageError("A TextProtocol object has its own prompt. Pass it when you build it, not in Prompts.")
    if protocol == "text":
        return tuple(each if isinstance(each, TextProtocol) else TextProtocol(each, text_prompt) for each in models)
    return tuple(models)


def _api(entry: object) -> type[RemoteModel] | None:
    if not isinstance(entry, str) or entry.strip().partition(":")[0] == "local":
        return None
    apis: tuple[type[RemoteModel], ...] = (ResponsesModel, AnthropicModel, ChatModel)
    return next(api for api in apis if entry.strip().startswith(api.prefix))


def _addressed(providers: list[Provider], client: object) -> Provider:
    return next((provider for provider in providers if made_by(client, provider)), providers[0])
