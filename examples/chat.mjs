// Ask through `keyturn proxy`, which does the verifying. Any OpenAI client works the same way.
//
// Usage: OPENAI_BASE_URL=http://127.0.0.1:8080/v1 OPENAI_API_KEY=TOKEN node examples/chat.mjs QUESTION

async function call(route, body) {
  const response = await fetch(process.env.OPENAI_BASE_URL + route, {
    method: body ? "POST" : "GET",
    headers: { authorization: `Bearer ${process.env.OPENAI_API_KEY}` },
    body: JSON.stringify(body),
  });
  const answer = await response.json();
  if (!response.ok) throw new Error(answer.error.message);
  return answer;
}

const models = await call("/models");
const answer = await call("/chat/completions", {
  model: models.data[0].id,
  messages: [{ role: "user", content: process.argv[2] }],
  max_tokens: 100,
});
console.log(answer.choices[0].message.content);
