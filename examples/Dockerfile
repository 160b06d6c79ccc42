# The image for kuberay_job.yaml. From the root of this checkout: docker build -f examples/Dockerfile -t autonode .
FROM rayproject/ray:2.61.0-py314-gpu
COPY --chown=ray autonode /home/ray/source/autonode
COPY --chown=ray search_spaces /home/ray/source/search_spaces
COPY --chown=ray pyproject.toml constraints.txt README.md LICENSE /home/ray/source/
RUN pip install --no-cache-dir --constraint /home/ray/source/constraints.txt /home/ray/source
