openapi: 3.1.0
info:
  title: keyturn
  version: 0.5.0
  description: >-
    Served over TLS 1.3 with a self-signed certificate that the evidence vouches for. Verify the
    evidence, and pin that certificate, before calling any route that takes a token, a visit or
    an order.
security:
  - token: []
paths:
  /healthz:
    get:
      summary: Whether the appliance can serve
      security: []
      responses:
        "200":
          description: It can.
          content:
            application/json:
              schema: {$ref: "#/components/schemas/Health"}
        default: {$ref: "#/components/responses/Error"}
  /v1/evidence:
    post:
      summary: Answer a challenge with evidence
      security: []
      requestBody:
        required: true
        content:
          application/json:
            schema: {$ref: "#/components/schemas/Challenge"}
      responses:
        "200":
          description: The evidence.
          content:
            application/json:
              schema: {$ref: "#/components/schemas/Evidence"}
        default: {$ref: "#/components/responses/Error"}
  /v1/chat/completions:
    post:
      summary: OpenAI's chat completions
      description: docs/api.md has the rules that tie one field to another, and what each does.
      requestBody:
        required: true
        content:
          application/json:
            schema: {$ref: "#/components/schemas/Chat"}
      responses:
        "200":
          description: The answer, or with `stream` its chunks.
          headers:
            x-ratelimit-limit-requests: {$ref: "#/components/headers/Count"}
            x-ratelimit-limit-tokens: {$ref: "#/components/headers/Count"}
            x-ratelimit-remaining-requests: {$ref: "#/components/headers/Count"}
            x-ratelimit-remaining-tokens: {$ref: "#/components/headers/Count"}
            x-ratelimit-reset-requests: {$ref: "#/components/headers/Reset"}
            x-ratelimit-reset-tokens: {$ref: "#/components/headers/Reset"}
          content:
            application/json:
              schema: {$ref: "#/components/schemas/ChatAnswer"}
            text/event-stream:
              schema:
                description: Each event's data is a `ChatChunk`, and the last is `[DONE]` or an `Error`.
                type: string
        default: {$ref: "#/components/responses/Error"}
  /v1/completions:
    post:
      summary: OpenAI's completions
      requestBody:
        required: true
        content:
          application/json:
            schema: {$ref: "#/components/schemas/Completion"}
      responses:
        "200":
          description: The answer, or with `stream` its chunks.
          headers:
            x-ratelimit-limit-requests: {$ref: "#/components/headers/Count"}
            x-ratelimit-limit-tokens: {$ref: "#/components/headers/Count"}
            x-ratelimit-remaining-requests: {$ref: "#/components/headers/Count"}
            x-ratelimit-remaining-tokens: {$ref: "#/components/headers/Count"}
            x-ratelimit-reset-requests: {$ref: "#/components/headers/Reset"}
            x-ratelimit-reset-tokens: {$ref: "#/components/headers/Reset"}
          content:
            application/json:
              schema: {$ref: "#/components/schemas/TextAnswer"}
            text/event-stream:
              schema:
                description: Each event's data is a `TextAnswer`, and the last is `[DONE]` or an `Error`.
                type: string
        default: {$ref: "#/components/responses/Error"}
  /v1/models:
    get:
      summary: List the model, its aliases, and then this tenant's adapters
      responses:
        "200":
          description: The models.
          content:
            application/json:
              schema: {$ref: "#/components/schemas/Models"}
        default: {$ref: "#/components/responses/Error"}
  /v1/models/{model}:
    get:
      summary: Describe one of those
      parameters:
        - {name: model, in: path, required: true, schema: {type: string, minLength: 1}}
      responses:
        "200":
          description: The model.
          content:
            application/json:
              schema: {$ref: "#/components/schemas/Model"}
        default: {$ref: "#/components/responses/Error"}
  /v1/catalogue:
    get:
      summary: The operator's published system prompts
      description: >-
        The statement's `sharing.catalogue` is `sha256:` and the digest of `prompts` as JSON, with
        sorted keys, no spaces, and `\u` escapes for all but ASCII. With no prompts it is null.
      responses:
        "200":
          description: The catalogue.
          content:
            application/json:
              schema: {$ref: "#/components/schemas/Catalogue"}
        default: {$ref: "#/components/responses/Error"}
  /v1/tenant:
    post:
      summary: A tenant's visit, which onboards, releases, revokes, rotates, erases, changes level or asks for status
      description: >-
        409 `stale_statement` asks the client to verify again. 409 `stale_record` carries the newer
        record, which the client merges with its own. A record of a new generation ends the tenant's
        requests and drops its key before the answer. While the engine holds a key, such a record
        must be erased or come with sealed keys, or it gets 409 `keys_needed`. Keys under an erased
        record get 409 `tenant_erased`. docs/architecture.md has the signed formats.
      security: []
      requestBody:
        required: true
        content:
          application/json:
            schema: {$ref: "#/components/schemas/Visit"}
      responses:
        "200":
          description: The engine holds the visit's record.
          content:
            application/json:
              schema: {$ref: "#/components/schemas/Receipt"}
        default: {$ref: "#/components/responses/Error"}
  /v1/tenant/usage:
    post:
      summary: A page of this tenant's usage, by user
      security: [{owner: []}]
      requestBody:
        required: true
        content:
          application/json:
            schema: {$ref: "#/components/schemas/UsageQuery"}
      responses:
        "200":
          description: The page.
          content:
            application/json:
              schema: {$ref: "#/components/schemas/UsagePage"}
        default: {$ref: "#/components/responses/Error"}
  /v1/adapters:
    get:
      summary: This tenant's adapters, served or not
      security: [{owner: []}]
      responses:
        "200":
          description: The adapters.
          content:
            application/json:
              schema: {$ref: "#/components/schemas/Listing"}
        default: {$ref: "#/components/responses/Error"}
    post:
      summary: Upload an adapter
      description: >-
        The body is the length of a `Manifest` in 8 bytes, little-endian, then that manifest as JSON,
        then the safetensors file. It needs a Content-Length.
      security: [{owner: []}]
      requestBody:
        required: true
        content:
          application/octet-stream:
            schema: {type: string, format: binary, minLength: 1}
      responses:
        "200":
          description: It is checked and stored.
          content:
            application/json:
              schema: {$ref: "#/components/schemas/Stored"}
        default: {$ref: "#/components/responses/Error"}
  /v1/adapters/terms:
    get:
      summary: What an adapter must fit
      security: [{owner: []}]
      responses:
        "200":
          description: The terms.
          content:
            application/json:
              schema: {$ref: "#/components/schemas/Terms"}
        default: {$ref: "#/components/responses/Error"}
  /v1/operator:
    post:
      summary: An order from the operator
      description: |
        The order is a JWS of type `keyturn-order`, signed by the operator's key, whose payload is an
        `Order`. Its `gateway` is the SHA-256 of the gateway's DER certificate, in hex. An order for
        another certificate gets 409 `stale_statement`.

        | `command` | `arguments` | answer |
        |---|---|---|
        | `tenants` | `TenantsArguments` | `Tenants` |
        | `suspend`, `resume` | `Names` | `Names` |
        | `remove` | `Names` | `Removed` |
        | `reinvite` | `ReinviteArguments` | `Reinvited` |
        | `plan` | `Assignment` | `Assignment` |
        | `plans` | `PlansArguments` | `Plans` |
        | `usage` | `UsageQuery` | `UsagePage` |
        | `sharing` | `SharingArguments` | `Pooling` |
      security: []
      requestBody:
        required: true
        content:
          application/json:
            schema: {$ref: "#/components/schemas/SignedOrder"}
      responses:
        "200":
          description: The command's answer.
          content:
            application/json:
              schema: {$ref: "#/components/schemas/OrderAnswer"}
        default: {$ref: "#/components/responses/Error"}
  /v1/operator/backup:
    get:
      summary: Back up the state and the adapters' encrypted files
      description: The order's command is `backup`, with no arguments.
      security: [{order: []}]
      responses:
        "200":
          description: The backup.
          content:
            application/x-tar:
              schema: {type: string, format: binary}
        default: {$ref: "#/components/responses/Error"}
  /v1/operator/restore:
    post:
      summary: Restore a backup
      description: The order's command is `restore`, with `RestoreArguments`.
      security: [{order: []}]
      requestBody:
        required: true
        content:
          application/x-tar:
            schema: {type: string, format: binary}
      responses:
        "200":
          description: What came back.
          content:
            application/json:
              schema: {$ref: "#/components/schemas/Restored"}
        default: {$ref: "#/components/responses/Error"}
  /metrics:
    get:
      summary: Metrics, for Prometheus
      security: [{metrics: []}]
      responses:
        "200":
          description: The metrics.
          content:
            text/plain:
              schema: {type: string}
        default: {$ref: "#/components/responses/Error"}
components:
  securitySchemes:
    token: {type: http, scheme: bearer, description: From `keyturn tenant token`.}
    owner: {type: http, scheme: bearer, description: A token with the claim `owner`.}
    order: {type: http, scheme: bearer, description: An order as /v1/operator takes it.}
    metrics: {type: http, scheme: bearer, description: From `keyturn operator metrics-token`.}
  headers:
    Count: {required: true, schema: {type: integer, minimum: 0}}
    Reset: {required: true, schema: {type: string, pattern: "^[0-9.]+s$"}}
  responses:
    Error:
      description: A refusal or failure. docs/reference.md lists the codes.
      headers:
        retry-after: {description: With a 429. In seconds., schema: {type: integer, minimum: 1}}
      content:
        application/json:
          schema: {$ref: "#/components/schemas/Error"}
  schemas:
    Error:
      type: object
      required: [error]
      properties:
        error:
          type: object
          required: [message, type, code, param]
          properties:
            message: {type: string}
            type: {type: string}
            code: {type: string}
            param: {type: [string, "null"]}
            record: {type: string, description: With `stale_record`.}
    Health:
      type: object
      required: [status]
      properties:
        status: {const: ok}
    Model:
      type: object
      additionalProperties: false
      required: [id, object, created, owned_by]
      properties:
        id: {type: string}
        object: {const: model}
        created: {type: integer}
        owned_by: {const: keyturn}
        parent: {type: string, description: An adapter's base model.}
    Models:
      type: object
      required: [object, data]
      properties:
        object: {const: list}
        data: {type: array, items: {$ref: "#/components/schemas/Model"}}
    Answer:
      type: object
      required: [id, object, created, model, choices]
      properties:
        id: {type: string}
        created: {type: integer}
        model: {type: string, description: As the request named it.}
        choices:
          type: array
          items:
            type: object
            required: [index, logprobs, finish_reason]
            properties:
              index: {type: integer, minimum: 0}
              finish_reason: {enum: [stop, length, tool_calls, null]}
        usage:
          type: object
          required: [prompt_tokens, completion_tokens, total_tokens, prompt_tokens_details]
          properties:
            prompt_tokens: {type: integer}
            completion_tokens: {type: integer}
            total_tokens: {type: integer}
            prompt_tokens_details:
              type: object
              required: [cached_tokens]
              properties:
                cached_tokens: {type: integer}
    ChatAnswer:
      allOf: [{$ref: "#/components/schemas/Answer"}]
      required: [usage]
      properties:
        object: {const: chat.completion}
        choices:
          items:
            required: [message]
            properties:
              logprobs: {$ref: "#/components/schemas/ChatLogprobs"}
              message:
                type: object
                additionalProperties: false
                required: [role, content, refusal]
                properties:
                  role: {const: assistant}
                  content: {type: [string, "null"]}
                  refusal: {type: "null"}
                  tool_calls: {type: array, items: {$ref: "#/components/schemas/ToolCall"}}
    ChatChunk:
      allOf: [{$ref: "#/components/schemas/Answer"}]
      properties:
        object: {const: chat.completion.chunk}
        choices:
          items:
            required: [delta]
            properties:
              logprobs: {$ref: "#/components/schemas/ChatLogprobs"}
              delta:
                type: object
                additionalProperties: false
                properties:
                  role: {const: assistant}
                  content: {type: string}
                  tool_calls:
                    type: array
                    items:
                      description: Only a call's first piece has its id, type and name.
                      type: object
                      required: [index, function]
                      properties:
                        index: {type: integer}
                        id: {type: string}
                        type: {const: function}
                        function:
                          type: object
                          required: [arguments]
                          properties:
                            name: {type: string}
                            arguments: {type: string}
    ChatLogprobs:
      type: [object, "null"]
      required: [content]
      properties:
        content:
          type: array
          items:
            allOf: [{$ref: "#/components/schemas/TokenLogprob"}]
            required: [top_logprobs]
            properties:
              top_logprobs: {type: array, items: {$ref: "#/components/schemas/TokenLogprob"}}
    TokenLogprob:
      type: object
      required: [token, logprob, bytes]
      properties:
        token: {type: string}
        logprob: {type: number}
        bytes: {type: [array, "null"], items: {type: integer}}
    TextAnswer:
      allOf: [{$ref: "#/components/schemas/Answer"}]
      properties:
        object: {const: text_completion}
        choices:
          items:
            required: [text]
            properties:
              text: {type: string}
              logprobs:
                type: [object, "null"]
                required: [tokens, text_offset, token_logprobs, top_logprobs]
                properties:
                  tokens: {type: array, items: {type: string}}
                  text_offset: {type: array, items: {type: integer}}
                  token_logprobs: {type: array, items: {type: [number, "null"]}}
                  top_logprobs:
                    type: array
                    items: {type: [object, "null"], additionalProperties: {type: number}}
    OrderAnswer:
      anyOf:
        - $ref: "#/components/schemas/Tenants"
        - $ref: "#/components/schemas/Names"
        - $ref: "#/components/schemas/Removed"
        - $ref: "#/components/schemas/Reinvited"
        - $ref: "#/components/schemas/Assignment"
        - $ref: "#/components/schemas/Plans"
        - $ref: "#/components/schemas/UsagePage"
        - $ref: "#/components/schemas/Pooling"
    # The rest is written from the code by `python -m tests.support.openapi`.
    AllowedTools:
      additionalProperties:
        enum:
        - null
        - []
      properties:
        mode:
          enum: [auto, required]
          type: string
        tools:
          items: {$ref: '#/components/schemas/Tool'}
          maxItems: 128
          minItems: 1
          type: array
      required: [mode, tools]
      type: object
    Assignment:
      additionalProperties: false
      properties:
        name: {pattern: '^[A-Za-z0-9][A-Za-z0-9._-]{0,63}$', type: string}
        plan: {pattern: '^[A-Za-z0-9][A-Za-z0-9._-]{0,63}$', type: string}
      required: [name, plan]
      type: object
    AzureEvidence:
      additionalProperties: false
      description: The quote's nonce is the SHA-256 of the CPU report data, which would not fit.
      properties:
        chain:
          items: {contentEncoding: base64url, type: string}
          maxItems: 8
          type: array
        crl:
          anyOf:
          - {contentEncoding: base64url, type: string}
          - {type: 'null'}
        hcl_report: {contentEncoding: base64url, type: string}
        pcrs:
          items: {contentEncoding: base64url, pattern: '^[A-Za-z0-9_-]{43}=*$', type: string}
          maxItems: 24
          type: array
        platform: {const: azure, default: azure, type: string}
        quote: {contentEncoding: base64url, type: string}
        signature: {contentEncoding: base64url, type: string}
      required: [hcl_report, chain, quote, signature, pcrs]
      type: object
    CalledFunction:
      additionalProperties:
        enum:
        - null
        - []
      properties:
        arguments: {type: string}
        name: {type: string}
        parsed_arguments:
          anyOf:
          - {}
          - {type: 'null'}
      required: [name, arguments]
      type: object
    Catalogue:
      additionalProperties: false
      properties:
        prompts:
          additionalProperties: {minLength: 1, type: string}
          maxProperties: 1000
          type: object
        version: {const: 1, default: 1, type: integer}
      required: [prompts]
      type: object
    Challenge:
      additionalProperties: false
      properties:
        challenge: {contentEncoding: base64url, pattern: '^[A-Za-z0-9_-]{43}=*$', type: string}
      required: [challenge]
      type: object
    Chat:
      additionalProperties:
        enum:
        - null
        - []
      properties:
        cache_salt:
          anyOf:
          - {maxLength: 1024, type: string}
          - {type: 'null'}
        frequency_penalty:
          anyOf:
          - {maximum: 2, minimum: -2, type: number}
          - {type: 'null'}
        logit_bias:
          anyOf:
          - additionalProperties: false
            maxProperties: 300
            patternProperties:
              ^[0-9]{1,8}$: {maximum: 100, minimum: -100, type: number}
            type: object
          - {type: 'null'}
        logprobs:
          anyOf:
          - {default: false, type: boolean}
          - {type: 'null'}
        max_completion_tokens:
          anyOf:
          - {maximum: 16777216, minimum: 0, type: integer}
          - {type: 'null'}
        max_tokens:
          anyOf:
          - {maximum: 16777216, minimum: 0, type: integer}
          - {type: 'null'}
        messages:
          items: {$ref: '#/components/schemas/Message'}
          maxItems: 10000
          minItems: 1
          type: array
        metadata:
          anyOf:
          - {additionalProperties: true, type: object}
          - {type: 'null'}
        modalities:
          anyOf:
          - items: {const: text, type: string}
            type: array
          - {type: 'null'}
        model: {type: string}
        n:
          anyOf:
          - {default: 1, maximum: 128, minimum: 1, type: integer}
          - {type: 'null'}
        parallel_tool_calls:
          anyOf:
          - {default: true, type: boolean}
          - {type: 'null'}
        prediction:
          anyOf:
          - {additionalProperties: true, type: object}
          - {type: 'null'}
        presence_penalty:
          anyOf:
          - {maximum: 2, minimum: -2, type: number}
          - {type: 'null'}
        prompt_cache_key:
          anyOf:
          - {maxLength: 1024, type: string}
          - {type: 'null'}
        prompt_cache_options:
          anyOf:
          - {additionalProperties: true, type: object}
          - {type: 'null'}
        prompt_cache_retention:
          anyOf:
          - {type: string}
          - {type: 'null'}
        reasoning_effort:
          anyOf:
          - {maxLength: 16, type: string}
          - {type: 'null'}
        response_format:
          anyOf:
          - {$ref: '#/components/schemas/ResponseFormat'}
          - {type: 'null'}
        safety_identifier:
          anyOf:
          - {type: string}
          - {type: 'null'}
        seed:
          anyOf:
          - {exclusiveMaximum: 9223372036854775808, minimum: -9223372036854775808, type: integer}
          - {type: 'null'}
        service_tier:
          anyOf:
          - {type: string}
          - {type: 'null'}
        stop:
          anyOf:
          - anyOf:
            - {maxLength: 1000, minLength: 1, type: string}
            - items: {maxLength: 1000, minLength: 1, type: string}
              maxItems: 4
              type: array
            default: []
          - {type: 'null'}
        store:
          anyOf:
          - {const: false, type: boolean}
          - {type: 'null'}
        stream:
          anyOf:
          - {default: false, type: boolean}
          - {type: 'null'}
        stream_options:
          anyOf:
          - {$ref: '#/components/schemas/StreamOptions'}
          - {type: 'null'}
        temperature:
          anyOf:
          - {maximum: 2, minimum: 0, type: number}
          - {type: 'null'}
        tool_choice:
          anyOf:
          - default: auto
            oneOf:
            - enum: [none, auto, required]
              type: string
            - {$ref: '#/components/schemas/ChosenTools'}
          - {type: 'null'}
        tools:
          anyOf:
          - default: []
            items: {$ref: '#/components/schemas/Tool'}
            maxItems: 128
            type: array
          - {type: 'null'}
        top_logprobs:
          anyOf:
          - {maximum: 20, minimum: 0, type: integer}
          - {type: 'null'}
        top_p:
          anyOf:
          - {maximum: 1, minimum: 0, type: number}
          - {type: 'null'}
        user:
          anyOf:
          - {type: string}
          - {type: 'null'}
        verbosity:
          anyOf:
          - {type: string}
          - {type: 'null'}
      required: [model, messages]
      type: object
    ChosenTools:
      additionalProperties:
        enum:
        - null
        - []
      properties:
        allowed_tools:
          anyOf:
          - {$ref: '#/components/schemas/AllowedTools'}
          - {type: 'null'}
        function:
          anyOf:
          - {$ref: '#/components/schemas/Function'}
          - {type: 'null'}
        type:
          enum: [function, allowed_tools]
          type: string
      required: [type]
      type: object
    Completion:
      additionalProperties:
        enum:
        - null
        - []
      properties:
        best_of:
          anyOf:
          - {const: 1, type: integer}
          - {type: 'null'}
        cache_salt:
          anyOf:
          - {maxLength: 1024, type: string}
          - {type: 'null'}
        echo:
          anyOf:
          - {default: false, type: boolean}
          - {type: 'null'}
        frequency_penalty:
          anyOf:
          - {maximum: 2, minimum: -2, type: number}
          - {type: 'null'}
        logit_bias:
          anyOf:
          - additionalProperties: false
            maxProperties: 300
            patternProperties:
              ^[0-9]{1,8}$: {maximum: 100, minimum: -100, type: number}
            type: object
          - {type: 'null'}
        logprobs:
          anyOf:
          - {maximum: 20, minimum: 0, type: integer}
          - {type: 'null'}
        max_tokens:
          anyOf:
          - {maximum: 16777216, minimum: 0, type: integer}
          - {type: 'null'}
        model: {type: string}
        n:
          anyOf:
          - {default: 1, maximum: 128, minimum: 1, type: integer}
          - {type: 'null'}
        presence_penalty:
          anyOf:
          - {maximum: 2, minimum: -2, type: number}
          - {type: 'null'}
        prompt:
          anyOf:
          - oneOf:
            - {minLength: 1, type: string}
            - items: {maximum: 16777216, minimum: 0, type: integer}
              minItems: 1
              type: array
          - items:
              oneOf:
              - {minLength: 1, type: string}
              - items: {maximum: 16777216, minimum: 0, type: integer}
                minItems: 1
                type: array
            maxItems: 128
            minItems: 1
            type: array
        prompt_cache_key:
          anyOf:
          - {maxLength: 1024, type: string}
          - {type: 'null'}
        seed:
          anyOf:
          - {exclusiveMaximum: 9223372036854775808, minimum: -9223372036854775808, type: integer}
          - {type: 'null'}
        stop:
          anyOf:
          - anyOf:
            - {maxLength: 1000, minLength: 1, type: string}
            - items: {maxLength: 1000, minLength: 1, type: string}
              maxItems: 4
              type: array
            default: []
          - {type: 'null'}
        stream:
          anyOf:
          - {default: false, type: boolean}
          - {type: 'null'}
        stream_options:
          anyOf:
          - {$ref: '#/components/schemas/StreamOptions'}
          - {type: 'null'}
        suffix:
          anyOf:
          - {const: '', type: string}
          - {type: 'null'}
        temperature:
          anyOf:
          - {maximum: 2, minimum: 0, type: number}
          - {type: 'null'}
        top_p:
          anyOf:
          - {maximum: 1, minimum: 0, type: number}
          - {type: 'null'}
        user:
          anyOf:
          - {type: string}
          - {type: 'null'}
      required: [model, prompt]
      type: object
    Evidence:
      additionalProperties: false
      properties:
        challenge: {contentEncoding: base64url, pattern: '^[A-Za-z0-9_-]{43}=*$', type: string}
        cpu:
          discriminator:
            mapping: {azure: '#/components/schemas/AzureEvidence', snp: '#/components/schemas/SnpEvidence',
              tdx: '#/components/schemas/TdxEvidence'}
            propertyName: platform
          oneOf:
          - {$ref: '#/components/schemas/SnpEvidence'}
          - {$ref: '#/components/schemas/TdxEvidence'}
          - {$ref: '#/components/schemas/AzureEvidence'}
        gpus:
          items: {$ref: '#/components/schemas/GpuEvidence'}
          maxItems: 8
          minItems: 1
          type: array
        path:
          items: {contentEncoding: base64url, pattern: '^[A-Za-z0-9_-]{43}=*$', type: string}
          maxItems: 32
          type: array
        release:
          anyOf:
          - {$ref: '#/components/schemas/SignedManifest'}
          - {type: 'null'}
        statement: {type: string}
        version: {const: 2, default: 2, type: integer}
      required: [challenge, path, statement, cpu, gpus]
      type: object
    Function:
      additionalProperties:
        enum:
        - null
        - []
      properties:
        description:
          anyOf:
          - {type: string}
          - {type: 'null'}
        name: {pattern: '^[A-Za-z0-9_.-]{1,128}$', type: string}
        parameters:
          anyOf:
          - {additionalProperties: true, type: object}
          - {type: 'null'}
        strict:
          anyOf:
          - {default: false, type: boolean}
          - {type: 'null'}
      required: [name]
      type: object
    GpuEvidence:
      additionalProperties: false
      properties:
        chain:
          items: {contentEncoding: base64url, type: string}
          maxItems: 8
          type: array
        driver_rim:
          anyOf:
          - {contentEncoding: base64url, type: string}
          - {type: 'null'}
        ocsp:
          default: []
          items: {contentEncoding: base64url, type: string}
          maxItems: 24
          type: array
        report: {contentEncoding: base64url, type: string}
        vbios_rim:
          anyOf:
          - {contentEncoding: base64url, type: string}
          - {type: 'null'}
      required: [report, chain]
      type: object
    JsonSchema:
      additionalProperties:
        enum:
        - null
        - []
      properties:
        description:
          anyOf:
          - {type: string}
          - {type: 'null'}
        name:
          anyOf:
          - {type: string}
          - {type: 'null'}
        schema:
          anyOf:
          - {additionalProperties: true, type: object}
          - {type: 'null'}
        strict:
          anyOf:
          - {default: false, type: boolean}
          - {type: 'null'}
      type: object
    JsonValue: {}
    Listing:
      additionalProperties: false
      properties:
        adapters:
          items: {$ref: '#/components/schemas/keyturn__protocol__adapters__Listed'}
          type: array
      required: [adapters]
      type: object
    Manifest:
      additionalProperties: false
      description: Leads an upload, behind its length. The safetensors file follows.
      properties:
        any_base: {default: false, type: boolean}
        config:
          additionalProperties: {$ref: '#/components/schemas/JsonValue'}
          type: object
        key_check: {pattern: '^[0-9a-f]{32}$', type: string}
        name: {pattern: '^[A-Za-z0-9][A-Za-z0-9._-]{0,63}$', type: string}
        version: {const: 1, default: 1, type: integer}
      required: [name, key_check, config]
      type: object
    Message:
      additionalProperties:
        enum:
        - null
        - []
      properties:
        annotations:
          anyOf:
          - items: {}
            type: array
          - {type: 'null'}
        content:
          anyOf:
          - default: ''
            oneOf:
            - {type: string}
            - items:
                anyOf:
                - {$ref: '#/components/schemas/TextPart'}
                - {$ref: '#/components/schemas/RefusalPart'}
              maxItems: 1000
              type: array
          - {type: 'null'}
        name:
          anyOf:
          - {type: string}
          - {type: 'null'}
        parsed:
          anyOf:
          - {}
          - {type: 'null'}
        refusal:
          anyOf:
          - {type: string}
          - {type: 'null'}
        role:
          enum: [system, developer, user, assistant, tool]
          type: string
        tool_call_id:
          anyOf:
          - {type: string}
          - {type: 'null'}
        tool_calls:
          anyOf:
          - default: []
            items: {$ref: '#/components/schemas/ToolCall'}
            maxItems: 1000
            type: array
          - {type: 'null'}
      required: [role]
      type: object
    Names:
      additionalProperties: false
      properties:
        names:
          items: {pattern: '^[A-Za-z0-9][A-Za-z0-9._-]{0,63}$', type: string}
          maxItems: 5000
          minItems: 1
          type: array
      required: [names]
      type: object
    Order:
      additionalProperties: false
      properties:
        arguments:
          additionalProperties: {$ref: '#/components/schemas/JsonValue'}
          default: {}
          type: object
        command: {type: string}
        gateway: {type: string}
        version: {const: 1, default: 1, type: integer}
      required: [gateway, command]
      type: object
    Plan:
      additionalProperties: false
      description: The defaults are the plan named `default`, until the operator defines another.
      properties:
        adapters: {default: 8, maximum: 64, minimum: 0, type: integer}
        concurrency: {default: 32, maximum: 1048576, minimum: 1, type: integer}
        context:
          anyOf:
          - {maximum: 1073741824, minimum: 2, type: integer}
          - {type: 'null'}
        n: {default: 128, maximum: 128, minimum: 1, type: integer}
        parked_mib:
          anyOf:
          - {maximum: 1073741824, minimum: 0, type: integer}
          - {type: 'null'}
        requests_per_minute: {default: 10000, maximum: 1099511627776, minimum: 1, type: integer}
        tokens_per_minute: {default: 10000000, maximum: 1099511627776, minimum: 1, type: integer}
        users: {default: 100000, maximum: 1073741824, minimum: 0, type: integer}
        weight: {default: 1, maximum: 100, minimum: 0.01, type: number}
      type: object
    Plans:
      additionalProperties: false
      properties:
        plans:
          additionalProperties: {$ref: '#/components/schemas/Plan'}
          type: object
      required: [plans]
      type: object
    PlansArguments:
      additionalProperties: false
      properties:
        plans:
          anyOf:
          - {maxLength: 131072, type: string}
          - {type: 'null'}
      type: object
    Pooling:
      additionalProperties: false
      description: The answer to a `sharing` order.
      properties:
        pooling: {type: boolean}
      required: [pooling]
      type: object
    Receipt:
      additionalProperties: false
      description: The gateway's answer to a visit.
      properties:
        name: {type: string}
        plan: {type: string}
        poll_seconds: {type: number}
        released: {type: boolean}
        signed_time: {type: number}
        suspended: {default: false, type: boolean}
      required: [name, plan, released, signed_time, poll_seconds]
      type: object
    RefusalPart:
      additionalProperties:
        enum:
        - null
        - []
      properties:
        refusal: {type: string}
        type: {const: refusal, type: string}
      required: [type, refusal]
      type: object
    ReinviteArguments:
      additionalProperties: false
      properties:
        invite: {pattern: '^[0-9a-f]{32}$', type: string}
        name: {pattern: '^[A-Za-z0-9][A-Za-z0-9._-]{0,63}$', type: string}
      required: [name, invite]
      type: object
    Reinvited:
      additionalProperties: false
      properties:
        cleared: {type: boolean}
        tenant: {$ref: '#/components/schemas/keyturn__protocol__accounts__Listed'}
      required: [tenant, cleared]
      type: object
    Removed:
      additionalProperties: false
      properties:
        cleared: {type: boolean}
        names:
          items: {pattern: '^[A-Za-z0-9][A-Za-z0-9._-]{0,63}$', type: string}
          maxItems: 5000
          minItems: 1
          type: array
      required: [names, cleared]
      type: object
    ResponseFormat:
      additionalProperties:
        enum:
        - null
        - []
      properties:
        json_schema:
          anyOf:
          - {$ref: '#/components/schemas/JsonSchema'}
          - {type: 'null'}
        type:
          enum: [text, json_object, json_schema]
          type: string
      required: [type]
      type: object
    RestoreArguments:
      additionalProperties: false
      description: The order's signature thus covers every byte that is restored.
      properties:
        sha256: {pattern: '^[0-9a-f]{64}$', type: string}
        size: {minimum: 0, type: integer}
      required: [sha256, size]
      type: object
    Restored:
      additionalProperties: false
      properties:
        adapter_files: {type: integer}
        left_out:
          items: {type: string}
          type: array
        returned:
          items: {type: string}
          type: array
      required: [returned, left_out, adapter_files]
      type: object
    SharingArguments:
      additionalProperties: false
      properties:
        pooling:
          anyOf:
          - {type: boolean}
          - {type: 'null'}
      type: object
    SignedManifest:
      additionalProperties: false
      properties:
        bundle: {contentEncoding: base64url, type: string}
        manifest: {contentEncoding: base64url, type: string}
      required: [manifest, bundle]
      type: object
    SignedOrder:
      additionalProperties: false
      properties:
        order: {type: string}
      required: [order]
      type: object
    SnpEvidence:
      additionalProperties: false
      properties:
        chain:
          items: {contentEncoding: base64url, type: string}
          maxItems: 8
          type: array
        crl:
          anyOf:
          - {contentEncoding: base64url, type: string}
          - {type: 'null'}
        platform: {const: snp, default: snp, type: string}
        report: {contentEncoding: base64url, type: string}
      required: [report, chain]
      type: object
    Stored:
      additionalProperties: false
      description: An upload is served once the tenant's record has this version under its name.
      properties:
        version: {pattern: '^[0-9a-f]{8}-(?:[0-9a-f]{64}|removed)$', type: string}
      required: [version]
      type: object
    StreamOptions:
      additionalProperties:
        enum:
        - null
        - []
      properties:
        include_obfuscation:
          anyOf:
          - {const: false, type: boolean}
          - {type: 'null'}
        include_usage:
          anyOf:
          - {default: false, type: boolean}
          - {type: 'null'}
      type: object
    TdxEvidence:
      additionalProperties: false
      properties:
        collateral: {type: string}
        event_log:
          anyOf:
          - {contentEncoding: base64url, type: string}
          - {type: 'null'}
        platform: {const: tdx, default: tdx, type: string}
        quote: {contentEncoding: base64url, type: string}
      required: [quote, collateral]
      type: object
    Tenants:
      additionalProperties: false
      properties:
        tenants:
          items: {$ref: '#/components/schemas/keyturn__protocol__accounts__Listed'}
          type: array
      required: [tenants]
      type: object
    TenantsArguments:
      additionalProperties: false
      properties:
        after: {default: '', maxLength: 64, type: string}
      type: object
    Terms:
      additionalProperties: false
      description: What an adapter must fit.
      properties:
        max_adapters: {type: integer}
        max_bytes: {type: integer}
        max_rank: {type: integer}
        model: {type: string}
        modules:
          additionalProperties:
            items: {type: integer}
            maxItems: 2
            minItems: 2
            type: array
          type: object
      required: [model, modules, max_rank, max_bytes, max_adapters]
      type: object
    TextPart:
      additionalProperties:
        enum:
        - null
        - []
      properties:
        prompt_cache_breakpoint:
          anyOf:
          - {additionalProperties: true, type: object}
          - {type: 'null'}
        text: {type: string}
        type: {const: text, type: string}
      required: [type, text]
      type: object
    Tool:
      additionalProperties:
        enum:
        - null
        - []
      properties:
        function: {$ref: '#/components/schemas/Function'}
        type: {const: function, type: string}
      required: [type, function]
      type: object
    ToolCall:
      additionalProperties:
        enum:
        - null
        - []
      properties:
        function: {$ref: '#/components/schemas/CalledFunction'}
        id: {type: string}
        index:
          anyOf:
          - {type: integer}
          - {type: 'null'}
        type:
          anyOf:
          - {const: function, default: function, type: string}
          - {type: 'null'}
      required: [id, function]
      type: object
    UsagePage:
      additionalProperties: false
      properties:
        next:
          anyOf:
          - {type: string}
          - {type: 'null'}
        rows:
          items: {$ref: '#/components/schemas/UsageRow'}
          type: array
      required: [rows, next]
      type: object
    UsageQuery:
      additionalProperties: false
      properties:
        cursor: {default: '', maxLength: 200, pattern: '^[ -~]*$', type: string}
        end: {maximum: 1099511627776, minimum: 0, multipleOf: 3600, type: integer}
        start: {maximum: 1099511627776, minimum: 0, multipleOf: 3600, type: integer}
      required: [start, end]
      type: object
    UsageRow:
      additionalProperties: false
      properties:
        account: {type: string}
        completion_tokens: {type: integer}
        failed: {type: integer}
        label:
          anyOf:
          - {type: string}
          - {type: 'null'}
        plan: {type: string}
        prompt_tokens: {type: integer}
        pseudonym: {type: string}
        requests: {type: integer}
        tenant: {type: string}
      required: [account, tenant, plan, pseudonym, label, requests, failed, prompt_tokens, completion_tokens]
      type: object
    Visit:
      additionalProperties: false
      properties:
        identity: {contentEncoding: base64url, pattern: '^[A-Za-z0-9_-]{43}=*$', type: string}
        invite:
          anyOf:
          - {type: string}
          - {type: 'null'}
        proof: {type: string}
      required: [identity, proof]
      type: object
    keyturn__protocol__accounts__Listed:
      additionalProperties: false
      properties:
        account: {type: string}
        id:
          anyOf:
          - {type: string}
          - {type: 'null'}
        name: {type: string}
        plan: {type: string}
        plan_defined: {type: boolean}
        status:
          enum: [active, suspended, reinvited]
          type: string
      required: [name, status, plan, plan_defined, account, id]
      type: object
    keyturn__protocol__adapters__Listed:
      additionalProperties: false
      properties:
        created:
          anyOf:
          - {type: integer}
          - {type: 'null'}
        id: {pattern: '^[0-9a-f]{32}$', type: string}
        name:
          anyOf:
          - {type: string}
          - {type: 'null'}
        rank:
          anyOf:
          - {type: integer}
          - {type: 'null'}
        size:
          anyOf:
          - {type: integer}
          - {type: 'null'}
        state:
          enum: [served, other_model, over_plan, over_limits, missing]
          type: string
      required: [id, state]
      type: object
