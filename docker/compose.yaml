# docker compose -f docker/compose.yaml run --rm tests
# docker compose -f docker/compose.yaml up notebook
# docker compose -f docker/compose.yaml run --rm submit      (starts the master and two workers)
name: sparkforest

x-image: &image
  image: sparkforest
  build:
    context: ..
    dockerfile: docker/Dockerfile
  init: true

services:
  tests:
    <<: *image
    command: [pytest, -q, -n, "2", --dist, loadfile]

  notebook:
    <<: *image
    # Jupyter prints the address with its token.
    command: [jupyter, lab, --ip, notebook, --no-browser, docs/notebooks]
    ports: ["127.0.0.1:8888:8888"]

  master:
    <<: *image
    command: [spark-class, org.apache.spark.deploy.master.Master, --host, master]
    ports: ["127.0.0.1:8080:8080"]

  worker:
    <<: *image
    command:
      - spark-class
      - org.apache.spark.deploy.worker.Worker
      - --cores
      - "2"
      - --memory
      - 2g
      - --work-dir
      - /tmp/work
      - spark://master:7077
    depends_on: [master]
    deploy:
      replicas: 2

  submit:
    <<: *image
    command:
      - spark-submit
      - --master
      - spark://master:7077
      - --properties-file
      - conf/spark/standalone.conf
      - jobs/train.py
      - --config
      - conf/jobs/forest.toml
      - --set
      - plan=planet
    depends_on: [worker]
