# A worker for the pool `kubernetes`. Make this the base of an overlay that sets your image and
# your server's URL: docs/guides/kubernetes.md shows one.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: rollyard
resources:
  - namespace.yaml
  - access.yaml
  - worker.yaml
configMapGenerator:
  - name: rollyard-worker
    literals:
      - PREFECT_API_URL=http://prefect-server.prefect:4200/api
      - POOL=kubernetes
