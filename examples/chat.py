"""Stream an answer from an appliance, which is verified before anything is sent.

Usage: OPENAI_API_KEY=$(keyturn tenant token NAME) python examples/chat.py URL POLICY QUESTION
"""

import sys

import openai

import keyturn

url, policy, question = sys.argv[1:]
client = openai.OpenAI(base_url=f"{url}/v1", http_client=keyturn.http_client(url, policy=policy))
try:
    stream = client.chat.completions.create(
        model=client.models.list().data[0].id,
        messages=[{"role": "user", "content": question}],
        max_tokens=100,
        stream=True,
    )
    for chunk in stream:
        print(chunk.choices[0].delta.content or "", end="", flush=True)
    print()
except (keyturn.AttestationRefused, openai.APIError) as error:
    sys.exit(str(error.__cause__ or error))
