# Four pods share one job: kubectl create -f kubernetes.yaml. Create it again to continue.
# It needs an image with shardrun installed, and a ReadWriteMany volume claim "data" that holds in/.
# This file has not run on a real Kubernetes.
apiVersion: batch/v1
kind: Job
metadata:
  generateName: shardrun-
spec:
  completionMode: Indexed
  completions: 4
  parallelism: 4
  backoffLimit: 12
  podFailurePolicy:
    rules:
      # An evicted pod releases its items, and its replacement goes on.
      - action: Ignore
        onPodConditions:
          - type: DisruptionTarget
      # 1: every item is settled and some failed. 2: nothing can run. Another pod would end the same way.
      - action: FailJob
        onExitCodes:
          containerName: shardrun
          operator: In
          values: [1, 2]
  template:
    spec:
      restartPolicy: Never
      containers:
        - name: shardrun
          image: registry.example.com/shardrun:latest
          # No shell in between, so that SIGTERM reaches shardrun.
          command: [shardrun, --require-gpu, /data/in, /data/out]
          env:
            # On the volume, so that the weights outlast the pod.
            - name: HF_HOME
              value: /data/huggingface
          resources:
            limits:
              nvidia.com/gpu: 1
              cpu: 4
              memory: 16Gi
          volumeMounts:
            - name: data
              mountPath: /data
      volumes:
        - name: data
          persistentVolumeClaim:
            claimName: data
