# One worker per GPU. Each is a whole ComfyUI with its own queue and data, and all share one folder of models.
#
# Set the image, the number of replicas, the GPU resource and the render group for your cluster. ComfyUI has no login,
# so nothing is exposed: reach a worker with
#   kubectl port-forward --address 127.0.0.1 pod/comfyui-vulkan-0 8188:8188
# or from a pod labelled comfyui-vulkan-client=true, at comfyui-vulkan-0.comfyui-vulkan:8188.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: comfyui-vulkan
spec:
  replicas: 2
  serviceName: comfyui-vulkan
  podManagementPolicy: Parallel
  selector:
    matchLabels: { app: comfyui-vulkan }
  template:
    metadata:
      labels: { app: comfyui-vulkan }
    spec:
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        runAsGroup: 1000
        fsGroup: 1000
        fsGroupChangePolicy: OnRootMismatch
        supplementalGroups: [109] # On a node: stat -c %g /dev/dri/renderD128
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: comfyui
          image: registry.example/comfyui-vulkan:latest # Push the image that you built.
          ports:
            - { name: http, containerPort: 8188 }
          resources:
            requests: { cpu: "2", memory: 16Gi }
            limits:
              amd.com/gpu: 1 # Or gpu.intel.com/i915, gpu.intel.com/xe or nvidia.com/gpu.
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          startupProbe:
            httpGet: { path: /prompt, port: http }
            periodSeconds: 10
            failureThreshold: 60
          readinessProbe:
            httpGet: { path: /prompt, port: http }
            periodSeconds: 30
            timeoutSeconds: 20
          volumeMounts:
            - { name: data, mountPath: /data }
            - { name: models, mountPath: /data/models }
            - { name: tmp, mountPath: /tmp }
      volumes:
        - name: models
          persistentVolumeClaim: { claimName: comfyui-vulkan-models }
        - name: tmp
          emptyDir: {}
  volumeClaimTemplates:
    - metadata: { name: data }
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: { storage: 50Gi }
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: comfyui-vulkan-models
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: { storage: 200Gi }
---
# Headless: a prompt's progress and results exist only on the worker that took it.
apiVersion: v1
kind: Service
metadata:
  name: comfyui-vulkan
spec:
  clusterIP: None
  selector: { app: comfyui-vulkan }
  ports:
    - { name: http, port: 8188 }
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: comfyui-vulkan
spec:
  podSelector:
    matchLabels: { app: comfyui-vulkan }
  ingress:
    - from:
        - podSelector:
            matchLabels: { comfyui-vulkan-client: "true" }
      ports:
        - port: 8188
