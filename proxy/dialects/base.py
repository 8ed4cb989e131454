"""The protocol that each API implements, and the types that the gateway sees.

The gateway never asks which API a call uses. It reads the traits of `Request.api` and calls its methods.
"""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any
from urllib.parse import unquote

from msgspec import Raw, Struct, json

from proxy.core.limits import timestamp
from proxy.core.tiers import FLEX
from proxy.core.usage import Usage
from proxy.core.wire import Wire

# These modules import this one, so they are loaded only when they are used.
lazy from proxy.dialects import ir
lazy from proxy.dialects.costs import CostDrivers
lazy from proxy.dialects.jsontext import TEXT, decoded
lazy from proxy.dialects.outgoing import Outgoing
lazy from proxy.dialects.streams import StreamParser
lazy from proxy.dialects.translation import ReplyDecoder, ReplyEncoder

type Json = dict[str, Any]
type Fields = dict[str, Raw]  # a JSON object whose values are still undecoded
# The parts of one body, kept apart so that long ones are not copied.
type Pieces = tuple[bytes | memoryview, ...]
# A longer body is read and translated in a thread. Dense JSON of this size blocks the event loop for 40 ms.
BULKY = 400_000
USUAL_MAX_OUTPUT = 32768  # the longest answer that is assumed of a model with no declared `max_output`


class Malformed(Exception):
    """The caller's body cannot be read. The message names the cause."""


class UnsupportedCall(Exception):
    """This target cannot take something that the call depends on. The message says what."""


class UntranslatableReply(Exception):
    """A provider's reply cannot be translated into the caller's API. The message quotes no output."""


class Request(Struct, kw_only=True):
    """A caller's call, read only as far as routing and admission need."""

    api: Api
    method: str
    path: str  # after `/v1/`, with no query
    content_type: str
    body: bytes
    fields: Fields = {}  # the top level of a JSON body; else empty
    model: str | None = None  # once the call is read, None only if the API is opaque
    stream: bool = False
    stream_type: str | None = None  # the content type of the stream, if the caller wants other than events
    header_tier: str | None = None  # a service tier that a header asks for
    input_tokens: int = 0  # an estimate
    output_cap: int | None = None  # the caller's cap on the output of each choice
    choices: int = 1
    generates: bool = True  # whether the reply has output tokens
    creates: bool = False  # whether sending it twice could make two of something
    background: bool = False  # the provider goes on working after it has replied
    state_ids: tuple[str, ...] = ()  # the ids of objects stored at a provider that the call names
    # Fingerprints of the signed or encrypted reasoning in its conversation.
    reasoning_ids: tuple[str, ...] = ()
    has_media: bool = False  # the prompt holds an image, a document or a sound
    translated_reasoning: bool = False  # the conversation holds reasoning or ids that another API wrote


class Progress(Struct):
    """Says how far a stored response has got."""

    id: str
    has_ended: bool
    usage: Usage | None = None
    model: object = None


class Answer(Struct):
    """What Tidegate found in a whole 2xx reply."""

    body: bytes  # as the caller should get it
    usage: Usage | None = None
    error: bytes | None = None  # set if the reply is a failure; it never holds model output
    issued: tuple[str, ...] = ()  # state ids and reasoning fingerprints that a later call may name
    empty: bool = False  # it has no output, although neither a filter nor the output cap stopped it
    progress: Progress | None = None
    model: object = None  # the model that the reply names


class Destination(Struct):
    """The target that a call is being prepared for, and the bounds that the call gets there."""

    wire: Wire
    model: str
    foreign: frozenset[str]  # fingerprints of reasoning that this target did not issue
    output_cap: int | None  # replaces the caller's cap, if set
    max_output: int  # the model's longest reply, declared or assumed
    tool_uses: int | None  # the most times that hosted tools may run, if set
    marks_cache: bool = False  # a translation should mark the prompt for the provider's cache


class Dialect(ABC):
    """What a vendor's APIs share: how keys are sent, how errors look and how its SDKs are configured."""

    name: str  # the value of `dialect` in the configuration
    own_paths: re.Pattern[str]  # a request whose path starts so is in this dialect
    marker_header: str | None = None  # so is a request for any other path that has this header
    url_prefix = "v1/(?!v1/)"  # a pattern for what its clients put before an API's path
    own_prefix: str | None = None  # a pattern for the prefixes that no other dialect uses
    key_header: str
    key_parameter: str | None = None  # a query parameter in which callers may send the key instead
    fixed_headers: frozendict[str, str] = frozendict()  # sent with every call to a provider
    passed_headers: tuple[str, ...] = ()  # passed on from the caller, unless the call is translated
    list_headers: tuple[str, ...] = ()  # those of them whose values are added to the provider's own
    keep_alive = b": keep-alive\n\n"  # bytes that its clients skip in a stream
    sdk_version_path = ""  # what its SDKs add to a base URL by themselves
    # The environment variables that its SDKs read. `tidegate run` fills in the first key variable.
    url_variables: tuple[str, ...]
    key_variables: tuple[str, ...]
    overriding_key_variables: tuple[str, ...] = ()  # those that its SDKs prefer to the first
    headers_variable: str
    headers_separator = "\n"  # between the headers in that variable

    def with_version(self, url: str) -> str:
        """Completes a base URL as its SDKs would. Needed if `sdk_version_path` is set."""
        return url if url.endswith(self.sdk_version_path) else url + self.sdk_version_path

    def url(self, base_url: str, path: str) -> str:
        """Returns the address of a path at a provider."""
        return f"{base_url}/{path}"

    def client_timeout(self, headers: Mapping[str, str]) -> float:
        """Returns how long the caller waits for a reply, if its headers show that in this dialect's way."""
        return math.inf

    @abstractmethod
    def error(self, status: int, code: str | None, message: str) -> Json:
        """Builds the object that describes an error."""

    def add_reset(self, error: Json, resets_at: float) -> None:
        """Adds to such an object the time at which a call may succeed again."""
        error["resets_at"] = math.ceil(resets_at)

    def error_body(self, error: Json) -> Json:
        """Wraps such an object as the body of a reply."""
        return {"error": error}

    @abstractmethod
    def error_event(self, error: Json) -> bytes:
        """Wraps such an object as the last bytes of a stream."""

    @abstractmethod
    def is_own_error(self, body: Json) -> bool:
        """Says whether a provider's error, which has an `error.message`, is already in this dialect."""

    def listed_model(self, path: str) -> str | None:
        """Returns the model that a GET of this path asks about, "" for the list, and None for other paths."""
        first, _, name = path.partition("/")
        return unquote(name) if first == "models" else None

    def adapt(self, call: Outgoing, wire: Wire) -> None:  # noqa: B027
        """Changes a finished call for a cloud that serves the dialect in its own way."""

    def refused_values(self, error: str) -> list[str]:
        """Returns the values of `list_headers` that a provider's error names as unknown."""
        return []

    def describe_model(self, name: str, created: int) -> Json:
        """Builds one entry of the model list. Both OpenAI's and Anthropic's clients read this shape."""
        entry = {"id": name, "object": "model", "created": created, "owned_by": "tidegate"}
        return entry | {"type": "model", "display_name": name, "created_at": timestamp(created)}

    def list_models(self, entries: list[Json]) -> Json:
        first, last = (entries[0]["id"], entries[-1]["id"]) if entries else (None, None)
        return {"object": "list", "data": entries, "has_more": False, "first_id": first, "last_id": last}


class Api(ABC):
    """One format for requests and replies. An instance has no state, and serves all calls."""

    name: str  # the `api` field of the log
    dialect: Dialect
    path: str  # after `/v1/`. An API with the model in its URL overrides `matches` and `upstream_path`.

    opaque = False  # Tidegate relays the call without knowing what the path does
    counts_tokens = False  # if no target can take the call, Tidegate answers with `token_count`
    same_model_only = False  # a reply from any other model would be useless, as an embedding is
    can_probe = True  # a probe can check a failure of such a call
    stores_replies = False  # a later call can continue from a reply by naming its id
    requires_output_cap = False  # every request must name an output cap
    usual_tool_uses = 0  # the uses of hosted tools that are assumed of a call that names no bound
    rereads_prompt = False  # each use of a hosted tool is billed for the whole prompt again
    # For prompt caches: the fields that a cached prefix covers, in order, with the conversation last.
    prompt_fields: tuple[str, ...] = ()
    cache_mark = b""  # the key, with its quotes, that marks the end of a prefix to cache
    caches_only_marked = False  # its providers cache nothing else
    answer_role = b""  # the role, with its quotes, that each of the model's turns has
    uncached_note: re.Pattern[bytes] | None = None  # a list's first block, if caches ignore it
    tier_field = ""  # the field that asks for a service tier, if one of those is flex
    separate_tier = FLEX  # the tier that can be full while the standard one has room
    # Fields of a target's `params` that this API has inside an object, with the object's name and their own.
    nested_params: frozendict[str, tuple[str, str]] = frozendict()
    missing_path_hint: str | None = None  # the settings to check when a provider does not serve `path`
    event_marker = b""  # `error_event` gets the latest events that held these bytes
    # `tidegate explain` recognises a saved reply by this field, and a saved stream by these bytes.
    output_field = ""
    stream_marker: bytes | None = None

    parser: Callable[..., StreamParser]  # takes a ReplyDecoder if the stream is to be translated
    reply_type: json.Decoder[Any]  # decodes a whole reply into an Envelope
    reply_encoder: type[ReplyEncoder]  # needed if `decode_request` is implemented
    reply_decoder: type[ReplyDecoder] | None = None  # set if calls can be translated into this API

    def matches(self, path: str) -> bool:
        """Says whether a POST to this path is a call of this API."""
        return path == self.path

    def usual_spelling(self, name: str) -> str:
        """Returns a field's usual name, if the API also takes it under another."""
        return name

    def upstream_path(self, model: str, stream: bool) -> str:
        """Returns the path under the provider's base URL."""
        return self.path

    @abstractmethod
    def read_request(self, request: Request) -> None:
        """Fills in the request from its path and body. Raises Malformed if they cannot be read."""

    def read_options(self, request: Request, query: str, headers: Mapping[str, str]) -> str:
        """Fills in what the query and the headers say about the call. Returns the query to pass on."""
        return query

    def named_tier(self, request: Request) -> str | None:
        """The service tier that the call itself asks for."""
        named = request.fields.get(self.tier_field)
        return decoded(TEXT, named) if named else None

    def is_free(self, request: Request) -> bool:
        """Says whether the provider charges nothing for the call."""
        return self.counts_tokens

    def uses_model_limits(self, request: Request) -> bool:
        """Says whether the call counts against the limits of the model that it names."""
        return not self.counts_tokens

    def searches_by_itself(self, request: Request, model: str) -> bool:
        """Says whether the model runs a paid web search that its reply does not report."""
        return False

    def unbounded_tool(self, drivers: CostDrivers, model: str) -> str | None:
        """Names a hosted tool of the call whose uses are billed, and cannot be limited at this model."""
        return next(iter(drivers.unbounded_tools), None)

    @abstractmethod
    def cost_drivers(self, request: Request) -> CostDrivers:
        """Finds what can raise the call's cost above that of its plain tokens."""

    @abstractmethod
    def expects_output(self, request: Request) -> bool:
        """Says whether a reply with no output would be a failure."""

    def is_served(self, request: Request, to: Destination) -> bool:
        """Says whether the target takes the call in this API. If not, the call is translated."""
        return to.wire.dialect == self.dialect.name

    @abstractmethod
    def relayed_body(self, request: Request, to: Destination) -> Pieces:
        """Returns the body for a target that serves this API. Raises UnsupportedCall if it cannot."""

    @abstractmethod
    def read_answer(self, request: Request, body: bytes) -> Answer:
        """Reads the whole 2xx reply to a call that was not translated."""

    def relay_parser(self, request: Request, wire: Wire) -> StreamParser:
        """Makes the parser for the stream of a call that was not translated."""
        return self.parser()

    def decode_request(self, fields: Fields) -> ir.Call:
        """Reads a caller's request for translation. Raises UnsupportedCall if it cannot be translated."""
        raise UnsupportedCall(f"it has no {self.name} API")

    def encode_request(self, call: ir.Call, to: Destination) -> Fields:
        """Writes a translated request. Needed if `reply_decoder` is set."""
        raise NotImplementedError

    def probe(self, wire: Wire, model: str) -> Json | None:
        """Returns the body of the smallest call. With None, the default API's probe is translated."""
        return None

    def token_count(self, tokens: int) -> Json:
        """Builds the reply to a token count."""
        return {"input_tokens": tokens}

    def error_event(self, request: Request, dialect: Dialect, failure: StreamFailure) -> bytes:
        """Ends a stream so that the official SDKs raise, wherever in the stream it comes."""
        return dialect.error_event(dialect.error(failure.status, failure.code, failure.message))


class StreamFailure(Struct):
    """An error that must be sent as an event, because the reply's status has already gone out."""

    status: int
    code: str
    message: str
    opening: bytes = b""  # the first events that the caller got
    latest: bytes = b""  # the latest events that held the API's `event_marker`
