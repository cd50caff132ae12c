# Any image with Python 3.11 or later. One that has PyTorch keeps its own.
ARG IMAGE=python:3.12
FROM ${IMAGE}
COPY pyproject.toml README.md LICENSE /opt/megarun/
COPY src /opt/megarun/src
RUN pip install --no-cache-dir "/opt/megarun[eval,parquet]"
ENTRYPOINT []
CMD ["megarun", "doctor"]
