# `keyturn proxy`, to run beside an application. docs/tenants.md says how to start it.
FROM python:3.15-slim AS build
WORKDIR /source
COPY . .
RUN python -m venv /opt/tools && /opt/tools/bin/pip install --require-hashes -r locks/uv.txt
RUN /opt/tools/bin/uv venv --no-project --python python /opt/keyturn
RUN /opt/tools/bin/uv pip install --python /opt/keyturn --compile-bytecode -c locks/requirements.txt .

FROM python:3.15-slim
COPY --from=build /opt/keyturn /opt/keyturn
USER 65534:65534
ENTRYPOINT ["/opt/keyturn/bin/keyturn", "proxy", "--port", "8080"]
