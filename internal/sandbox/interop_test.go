//go:build interop

package sandbox

import (
	"context"
	"crypto/rand"
	"crypto/rsa"
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"encoding/pem"
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/rollmill/rollmill/internal/bus"
	"github.com/rollmill/rollmill/internal/config"
	"github.com/rollmill/rollmill/internal/proc"
	"github.com/rollmill/rollmill/internal/pyenv"
	"github.com/rollmill/rollmill/internal/sandbox/sandboxtest"
	"github.com/rollmill/rollmill/internal/testkit"
)

// vendorCheck reads each request into the type that the vendor generated from its API's specification. Those types keep
// a field that they do not know apart.
const vendorCheck = `
import json, sys, attrs
from blaxel.core.client.models import Sandbox
from blaxel.core.sandbox.client.models import ProcessRequest
from daytona_api_client import CreateSandbox
from daytona_toolbox_api_client import ExecuteRequest

def unknown(value):
    names = [f.name for f in attrs.fields(type(value))] if attrs.has(type(value)) else list(getattr(type(value), "model_fields", []))
    found = list(getattr(value, "additional_properties", [])) if len(names) > 1 else []
    return found + [name for field in names for name in unknown(getattr(value, field))]

requests = json.loads(sys.argv[1])
for route, kind in {
    "POST /api/sandbox": CreateSandbox, "POST /toolbox/{name}/process/execute": ExecuteRequest,
    "POST /v0/sandboxes": Sandbox, "POST /run/{name}/process": ProcessRequest,
}.items():
    assert unknown(kind.from_dict({**requests[route], "planted": 1})) == ["planted"], (route, unknown(kind.from_dict(requests[route])))
print("valid")
`

func TestRequestsFitTheVendorsOwnTypes(t *testing.T) {
	sandboxtest.NeedBubblewrap(t)
	env := must(pyenv.Light(t.Context(), nil, "blaxel==0.4.24", "daytona-api-client==0.242.0", "daytona-toolbox-api-client==0.242.0"))
	requests := map[string]json.RawMessage{}
	for _, name := range []string{"daytona", "blaxel"} {
		service := standIns[name](t, bubblewrap{}, "")
		create(t, newManager(t, config.Sandbox{Provider: name, Region: "us"}, nil), smallSpec("blaxel/base-image"))
		for route, body := range service.requests {
			requests[route] = body
		}
	}
	command := env.Command(t.Context(), "-c", vendorCheck, string(must(json.Marshal(requests))))
	command.Env = append(command.Env, "DO_NOT_TRACK=1", "BL_ENABLE_OPENTELEMETRY=false", "HOME="+t.TempDir())
	if output, err := command.CombinedOutput(); err != nil || !strings.Contains(string(output), "valid") {
		t.Errorf("%v\n%s", err, output)
	}
}

func daemon(t *testing.T, args ...string) {
	var output proc.Tail
	p := must(proc.Start(context.Background(), proc.Command{Args: args, Stdout: &output, Stderr: &output}))
	t.Cleanup(func() {
		if p.Stop(0); t.Failed() {
			t.Logf("%s: %s", args[0], output.String())
		}
	})
}

// startAPIServer runs a real API server in which the chart's role is all that the worker's user has.
func startAPIServer(t *testing.T) (admin api) {
	for _, program := range []string{"etcd", "kube-apiserver", "kubectl", "helm"} {
		if _, err := exec.LookPath(program); err != nil {
			t.Skipf("%v; conda-forge has etcd, kubernetes-server, kubernetes-client and kubernetes-helm", err)
		}
	}
	ports := must(proc.FreePorts(3))
	store, peer, port := "http://127.0.0.1:"+ports[0], "http://127.0.0.1:"+ports[1], ports[2]
	server := "https://127.0.0.1:" + port
	kubeconfig := func(token string) string {
		return fmt.Sprintf(`{"current-context": "c", "contexts": [{"name": "c", "context": {"cluster": "c", "user": "u"}}],
			"clusters": [{"name": "c", "cluster": {"server": %q, "certificate-authority": "apiserver.crt"}}], "users": [{"name": "u", "user": {"token": %q}}]}`, server, token)
	}
	key := x509.MarshalPKCS1PrivateKey(must(rsa.GenerateKey(rand.Reader, 2048)))
	dir := testkit.Project(t, map[string]string{
		"tokens.csv":  "admin-key,admin,1,system:masters\nworker-key,system:serviceaccount:default:fleet-worker,2\n",
		"signing.pem": string(pem.EncodeToMemory(&pem.Block{Type: "RSA PRIVATE KEY", Bytes: key})),
		"admin":       kubeconfig("admin-key"), "worker": kubeconfig("worker-key"),
	})
	daemon(t, "etcd", "--data-dir", dir+"/etcd", "--listen-client-urls", store, "--advertise-client-urls", store, "--listen-peer-urls", peer)
	daemon(t, "kube-apiserver", "--etcd-servers", store, "--cert-dir", dir, "--bind-address=127.0.0.1", "--advertise-address=127.0.0.1", "--secure-port", port,
		"--endpoint-reconciler-type=none", "--authorization-mode=RBAC", "--token-auth-file", dir+"/tokens.csv", "--disable-admission-plugins=ServiceAccount",
		"--service-account-issuer=https://issuer.invalid", "--service-account-key-file", dir+"/signing.pem", "--service-account-signing-key-file", dir+"/signing.pem",
		"--service-cluster-ip-range=10.0.0.0/24")
	client := &http.Client{Transport: &http.Transport{TLSClientConfig: &tls.Config{InsecureSkipVerify: true}}}
	admin = api{client, server, http.Header{"Authorization": {"Bearer admin-key"}}}
	ctx, cancel := context.WithTimeout(t.Context(), 5*time.Minute)
	defer cancel()
	check(t, await(ctx, func() (bool, error) {
		return errors.Join(admin.call(ctx, http.MethodGet, "/readyz", nil, nil), admin.call(ctx, http.MethodGet, "/api/v1/namespaces/default", nil, nil)) == nil, nil
	}))
	check(t, admin.call(ctx, http.MethodPost, "/api/v1/namespaces", object{"metadata": object{"name": "boxes"}}, nil))
	role := testkit.Output(t, testkit.Root(t), "helm", "template", "fleet", "deploy/helm/rollmill", "--namespace", "default", "--show-only", "templates/sandboxes.yaml",
		"--set", "sandboxes.namespace=boxes", "--set-file", "model.config=examples/hidden-answer/train.toml")
	check(t, os.WriteFile(filepath.Join(dir, "role.yaml"), []byte(role), 0o600))
	testkit.Output(t, dir, "kubectl", "--kubeconfig", "admin", "--cache-dir", "cache", "apply", "--filename", "role.yaml")
	t.Setenv("KUBECONFIG", filepath.Join(dir, "worker"))
	return admin
}

// standInNode plays scheduler and kubelet: it gives each Pod a bubblewrap sandbox, and serves its commands.
func standInNode(t *testing.T, admin api) {
	node := newStandIn(t, bubblewrap{}, "", "", (*httptest.Server).StartTLS)
	node.handle("/exec/boxes/{name}/sandbox", serveExec)
	address := must(url.Parse(node.url))
	check(t, admin.call(t.Context(), http.MethodPost, "/api/v1/nodes", object{"metadata": object{"name": "node"}, "status": object{
		"addresses": []object{{"type": "InternalIP", "address": "127.0.0.1"}}, "daemonEndpoints": object{"kubeletEndpoint": object{"Port": json.Number(address.Port())}},
	}}, nil))
	const pods = "/api/v1/namespaces/boxes/pods"
	var running sync.WaitGroup
	t.Cleanup(running.Wait)
	running.Go(func() {
		for ctx := t.Context(); bus.Sleep(ctx, 100*time.Millisecond) == nil; {
			var pending struct {
				Items []struct{ Metadata struct{ Name string } }
			}
			_ = admin.call(ctx, http.MethodGet, pods+"?fieldSelector=status.phase=Pending", nil, &pending)
			for _, p := range pending.Items {
				name := p.Metadata.Name
				node.create(nil, name, nil, false, 0)
				_ = admin.call(ctx, http.MethodPost, pods+"/"+name+"/binding", object{"metadata": object{"name": name}, "target": object{"name": "node"}}, nil)
				patch := http.Header{"Content-Type": {"application/merge-patch+json"}}
				if response, err := admin.send(ctx, http.MethodPatch, pods+"/"+name+"/status", patch, []byte(`{"status": {"phase": "Running"}}`)); err == nil {
					response.Body.Close()
				}
			}
		}
	})
}

func TestKubernetesKeepsTheContractThroughARealAPIServer(t *testing.T) {
	sandboxtest.NeedBubblewrap(t)
	admin := startAPIServer(t)
	standInNode(t, admin)
	c := config.Sandbox{Provider: "kubernetes", Namespace: "boxes", ImagePullSecret: "registry"}
	contract(t, subject{manager: newManager(t, c, nil), image: "any", route: true})
	check(t, admin.call(t.Context(), http.MethodGet, "/apis/networking.k8s.io/v1/namespaces/boxes/networkpolicies/rollmill-sandbox-none", nil, nil))
	if err := newKubernetes(config.Sandbox{Namespace: "default"}).Check(t.Context()); !hasStatus(err, http.StatusForbidden) {
		t.Errorf("outside its namespace the worker got %v", err)
	}
}
