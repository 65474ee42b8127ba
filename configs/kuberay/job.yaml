# Loads one checkpoint onto 4 GPU workers, and prints the report: kubectl apply -f job.yaml
# Change the image (Ray 2.61 with shardload installed), the URI and the service account.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: shardload
spec:
  entrypoint: shardload load s3://bucket/model.pt --world 4 --config /etc/shardload/config.yaml
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: "2.61.0"
    headGroupSpec:
      rayStartParams:
        num-cpus: "0" # keeps workers off the head
      template:
        spec:
          serviceAccountName: checkpoint-reader # the head reads the manifest
          containers:
            - name: head
              image: your-image
              resources:
                limits: { cpu: "2", memory: 8Gi }
              volumeMounts:
                - { name: config, mountPath: /etc/shardload }
          volumes:
            - name: config
              configMap: { name: shardload }
    workerGroupSpecs:
      - groupName: gpu
        replicas: 4
        minReplicas: 4
        maxReplicas: 4
        rayStartParams: {}
        template:
          spec:
            serviceAccountName: checkpoint-reader # each worker uses its own credentials
            containers:
              - name: worker
                image: your-image
                resources:
                  limits: { cpu: "8", memory: 32Gi, nvidia.com/gpu: "1" }
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: shardload
data:
  config.yaml: |
    # Long enough for a lost pod's replacement to pull its image.
    world_timeout_s: 600
