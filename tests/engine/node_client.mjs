// Run by test_applications.py. The package reads OPENAI_BASE_URL and OPENAI_API_KEY.
import assert from "node:assert/strict";
import OpenAI from "openai";

const client = new OpenAI({ maxRetries: 0 });
const chat = client.chat.completions;
const asked = { model: "tiny", messages: [{ role: "user", content: "Hello" }] };
const schema = {
  type: "object",
  properties: { up: { type: "boolean" } },
  required: ["up"],
  additionalProperties: false,
};
const following = (schema) => ({ type: "json_schema", json_schema: { name: "a", strict: true, schema } });

assert.equal((await client.models.list()).data[0].id, "tiny");

const usage = { stream_options: { include_usage: true } };
const streamed = await chat.stream({ ...asked, ...usage, n: 2, max_completion_tokens: 3 }).finalChatCompletion();
assert.deepEqual(streamed.choices.map((choice) => choice.finish_reason), ["length", "length"]);
assert.equal(streamed.usage.completion_tokens, 6);

const parsed = await chat.parse({ ...asked, response_format: following(schema) });
assert.equal(typeof parsed.choices[0].message.parsed.up, "boolean");

const heard = [];
const wind = { name: "wind", strict: true, parameters: schema, parse: JSON.parse, function: (a) => heard.push(a.up) };
const tools = { tools: [{ type: "function", function: wind }], tool_choice: "required", parallel_tool_calls: false };
await chat.runTools({ ...asked, ...tools, stream: true }, { maxChatCompletions: 2 }).done();
assert.deepEqual(heard.map((up) => typeof up), ["boolean", "boolean"]);

const deadEnd = { type: "object", properties: { a: { $ref: "#" } }, required: ["a"] };
await assert.rejects(chat.stream({ ...asked, response_format: following(deadEnd) }).done(), /cannot be enforced/);
await assert.rejects(client.responses.create({ model: "tiny", input: "a" }), OpenAI.NotFoundError);
console.log("done");
