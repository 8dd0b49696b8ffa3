"""OpenAI's routes that are not served, and what to use instead."""

from keyturn.errors import ApiError

_CHAT = "Use POST /v1/chat/completions"
_STATELESS = f"{_CHAT}, with the whole conversation in `messages`."
_TEXT_ONLY = f"This appliance's model reads and writes only text. {_CHAT}."
_NO_FILES = f"No files are kept. {_CHAT}, with their text in `messages`."
_NO_VECTORS = "Run an embedding model on your own machine, where your text stays private."
_ADAPTERS = "Train a LoRA adapter with PEFT, and upload it with `keyturn tenant adapter add`."
_OPERATOR = "Use `keyturn tenant usage`, `keyturn tenant token` and `keyturn tenant revoke`."

# By the path's first step after /v1.
ALTERNATIVES = {
    "responses": f"{_CHAT}: in the SDKs, `chat.completions.create`.",
    "chat": f"No completions are stored. {_CHAT}, and keep the answer.",
    "completions": "Use POST /v1/completions.",
    "models": "Use GET /v1/models. `keyturn tenant adapter remove` deletes an adapter.",
    "batches": f"{_CHAT} for each request, as many at once as your plan allows.",
    "moderations": f"{_CHAT}, with your rules as the system message and a `response_format`.",
    "realtime": f"{_CHAT} with `stream`.",
    "evals": f"{_CHAT} from an evaluation tool of your own.",
    "engines": "Use POST /v1/completions, with `model` in the body.",
    **dict.fromkeys(["assistants", "threads", "conversations", "chatkit", "agents"], _STATELESS),
    **dict.fromkeys(["images", "audio", "videos"], _TEXT_ONLY),
    **dict.fromkeys(["files", "uploads", "containers", "skills"], _NO_FILES),
    **dict.fromkeys(["embeddings", "vector_stores"], _NO_VECTORS),
    **dict.fromkeys(["fine_tuning", "fine-tunes"], _ADAPTERS),
    **dict.fromkeys(["organization", "usage"], _OPERATOR),
}


def unknown_route(path: str) -> ApiError:
    """The path is never quoted: it may hold anything."""
    first, second, *_ = [*filter(None, path.split("/")), "", ""]
    if first in ALTERNATIVES or second == "v1":
        advice = "The base URL must end in /v1, once."
    elif first == "openai":
        advice = "Use an OpenAI client and not Azure's, with a base URL that ends in /v1."
    elif first == "v1" and second in ALTERNATIVES:
        advice = ALTERNATIVES[second]
    else:
        advice = f"{_CHAT}, POST /v1/completions or GET /v1/models."
    return ApiError(404, "unknown_route", f"This appliance serves no such route. {advice}")
