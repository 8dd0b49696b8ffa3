"""The gateway's connections share a thread, and so OpenSSL's queue of errors."""

import json
import time


def test_a_client_that_hangs_up_breaks_no_others_connection(appliance):
    leaver, neighbour = appliance.onboard("leaver"), appliance.onboard("stayer")
    body = json.dumps({"model": appliance.model.name, "prompt": "hi"}).encode()

    def slowly():
        asked = appliance.request(leaver, prompt="flood", stream=True)
        stream = appliance.http.send(asked, stream=True)
        time.sleep(0.2)  # until the gateway waits to write
        stream.close()
        for half in body[:9], body[9:]:
            time.sleep(0.2)
            yield half

    headers = {"authorization": f"Bearer {neighbour}"}
    response = appliance.http.post("/v1/completions", headers=headers, content=slowly())
    assert response.status_code == 200, response.text
