openapi: 3.1.0
info:
  title: keyturn
  version: 0.4.0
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
        "200": {description: It can.}
        default: {$ref: "#/components/responses/Error"}
  /v1/evidence:
    post:
      summary: Answer a challenge with evidence
      security: []
      requestBody:
        required: true
        content:
          application/json:
            schema:
              type: object
              additionalProperties: false
              required: [challenge]
              properties:
                challenge: {$ref: "#/components/schemas/Bytes32"}
      responses:
        "200":
          description: The evidence.
          content:
            application/json:
              schema: {$ref: "#/components/schemas/Evidence"}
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
            schema:
              type: object
              additionalProperties: false
              required: [identity, proof]
              properties:
                identity: {$ref: "#/components/schemas/Bytes32"}
                proof: {type: string, description: A JWS of type keyturn-visit.}
                invite: {type: [string, "null"], description: Needed on the first visit.}
      responses:
        "200":
          description: The engine holds the visit's record.
          content:
            application/json:
              schema:
                type: object
                required: [name, plan, released, signed_time, poll_seconds]
                properties:
                  name: {type: string}
                  plan: {type: string}
                  released: {type: boolean}
                  signed_time: {type: number, description: The latest time that the tenant signed.}
                  poll_seconds: {type: number, description: How long an agent should wait.}
        default: {$ref: "#/components/responses/Error"}
  /v1/operator:
    post:
      summary: An order from the operator
      description: >-
        The order is a JWS of type `keyturn-order`, signed by the operator's key. Its payload has
        `version` (1), `gateway` (the SHA-256 of the gateway's DER certificate, in hex), `command`
        and `arguments`. An order for another certificate gets 409 `stale_statement`. The one command
        is `sharing`: its argument `pooling` stops (false) or resumes (true) pooling, and without it
        nothing changes.
      security: []
      requestBody:
        required: true
        content:
          application/json:
            schema:
              type: object
              additionalProperties: false
              required: [order]
              properties:
                order: {type: string}
      responses:
        "200":
          description: The command's answer.
          content:
            application/json:
              schema:
                type: object
                properties:
                  pooling: {type: boolean, description: False while the operator has stopped it.}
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
              schema:
                type: object
                required: [version, prompts]
                properties:
                  version: {const: 1}
                  prompts: {type: object, additionalProperties: {type: string}}
        default: {$ref: "#/components/responses/Error"}
  /v1/models:
    get:
      summary: List the model, as OpenAI does
      responses:
        "200": {description: OpenAI's list of models.}
        default: {$ref: "#/components/responses/Error"}
  /v1/models/{model}:
    get:
      summary: Describe the model, as OpenAI does
      parameters:
        - {name: model, in: path, required: true, schema: {type: string}}
      responses:
        "200": {description: OpenAI's model object.}
        default: {$ref: "#/components/responses/Error"}
  /v1/chat/completions:
    post:
      summary: OpenAI's chat completions, with the fields listed in docs/reference.md
      requestBody:
        required: true
        content:
          application/json:
            schema: {type: object, required: [model, messages]}
      responses:
        "200": {$ref: "#/components/responses/Generation"}
        default: {$ref: "#/components/responses/Error"}
  /v1/completions:
    post:
      summary: OpenAI's completions, with the fields listed in docs/reference.md
      requestBody:
        required: true
        content:
          application/json:
            schema: {type: object, required: [model, prompt]}
      responses:
        "200": {$ref: "#/components/responses/Generation"}
        default: {$ref: "#/components/responses/Error"}
components:
  securitySchemes:
    token: {type: http, scheme: bearer, bearerFormat: JWT}
  responses:
    Generation:
      description: >-
        As OpenAI's. A stream that fails ends with an error event in place of `[DONE]`. Its code is
        `key_not_released` if the tenant has rotated or erased its key.
      content:
        application/json:
          schema: {type: object}
        text/event-stream:
          schema: {type: string}
    Error:
      description: A refusal or failure. docs/reference.md lists the codes.
      content:
        application/json:
          schema:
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
                  record: {type: string}
  schemas:
    Bytes: {type: string, contentEncoding: base64url}
    Bytes32: {type: string, contentEncoding: base64url, pattern: "^[A-Za-z0-9_-]{43}=?$"}
    OptionalBytes: {type: [string, "null"], contentEncoding: base64url}
    Chain:
      description: DER certificates, leaf first.
      type: array
      maxItems: 8
      items: {$ref: "#/components/schemas/Bytes"}
    SnpEvidence:
      type: object
      required: [platform, report, chain, crl]
      properties:
        platform: {const: snp}
        report: {$ref: "#/components/schemas/Bytes"}
        chain: {$ref: "#/components/schemas/Chain"}
        crl: {$ref: "#/components/schemas/OptionalBytes"}
    TdxEvidence:
      type: object
      required: [platform, quote, collateral, event_log]
      properties:
        platform: {const: tdx}
        quote: {$ref: "#/components/schemas/Bytes"}
        collateral: {description: As dcap-qvl reads it., type: string, contentMediaType: application/json}
        event_log: {$ref: "#/components/schemas/OptionalBytes"}
    AzureEvidence:
      type: object
      required: [platform, hcl_report, chain, crl, quote, signature, pcrs]
      properties:
        platform: {const: azure}
        hcl_report: {$ref: "#/components/schemas/Bytes"}
        chain: {$ref: "#/components/schemas/Chain"}
        crl: {$ref: "#/components/schemas/OptionalBytes"}
        quote: {$ref: "#/components/schemas/Bytes"}
        signature: {$ref: "#/components/schemas/Bytes"}
        pcrs: {type: array, maxItems: 24, items: {$ref: "#/components/schemas/Bytes32"}}
    GpuEvidence:
      type: object
      required: [report, chain, driver_rim, vbios_rim, ocsp]
      properties:
        report: {$ref: "#/components/schemas/Bytes"}
        chain: {$ref: "#/components/schemas/Chain"}
        driver_rim: {$ref: "#/components/schemas/OptionalBytes"}
        vbios_rim: {$ref: "#/components/schemas/OptionalBytes"}
        ocsp: {type: array, maxItems: 24, items: {$ref: "#/components/schemas/Bytes"}}
    Evidence:
      type: object
      required: [version, challenge, path, statement, cpu, gpus]
      properties:
        version: {const: 2}
        challenge: {$ref: "#/components/schemas/Bytes32"}
        path:
          description: The challenge's Merkle path.
          type: array
          items: {$ref: "#/components/schemas/Bytes32"}
        statement: {type: string, contentMediaType: application/json}
        cpu:
          oneOf:
            - $ref: "#/components/schemas/SnpEvidence"
            - $ref: "#/components/schemas/TdxEvidence"
            - $ref: "#/components/schemas/AzureEvidence"
        gpus:
          type: array
          minItems: 1
          maxItems: 8
          items: {$ref: "#/components/schemas/GpuEvidence"}
        release:
          description: The image's release manifest, and its Sigstore bundle.
          type: [object, "null"]
          required: [manifest, bundle]
          properties:
            manifest: {$ref: "#/components/schemas/Bytes"}
            bundle: {$ref: "#/components/schemas/Bytes"}
