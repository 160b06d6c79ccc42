# A search as a KubeRay job: kubectl apply -f examples/kuberay_job.yaml
# Build the image from the Dockerfile in this directory. Only the head mounts the volume, which holds the data,
# the run directory and the MLflow store, so that the run can be resumed after the cluster is deleted.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: autonode
spec:
  entrypoint: autonode search /volume/data.parquet --address auto --time 8h --out /volume/run --tracking-uri sqlite:////volume/mlflow.db
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: 2.61.0
    enableInTreeAutoscaling: true
    authOptions: {mode: token}
    headGroupSpec:
      serviceType: ClusterIP
      rayStartParams: {num-cpus: "0", disable-usage-stats: "true"}
      template:
        spec:
          containers:
            - name: head
              image: autonode
              resources:
                limits: {cpu: 4, memory: 32Gi}
              volumeMounts:
                - {name: volume, mountPath: /volume}
          volumes:
            - name: volume
              persistentVolumeClaim: {claimName: autonode}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 0
        minReplicas: 0
        maxReplicas: 2
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: worker
                image: autonode
                resources:
                  limits: {cpu: 32, memory: 128Gi, nvidia.com/gpu: 4}
