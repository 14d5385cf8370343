package proc

import (
	"fmt"
	"math/rand/v2"
	"net"
	"strconv"
)

// These ports lie below the ones that Linux and macOS hand out by default, and below Kubernetes' node ports.
const (
	firstPort = 20000
	portCount = 10000
)

// FreePorts returns n loopback ports for programs that will listen on them. The kernel does not choose them, because it
// could give the same port to another socket while a program is still starting.
func FreePorts(n int) (ports []string, err error) {
	for _, offset := range rand.Perm(portCount) {
		if len(ports) == n {
			break
		}
		port := strconv.Itoa(firstPort + offset)
		var listener net.Listener
		if listener, err = net.Listen("tcp", "127.0.0.1:"+port); err == nil {
			_ = listener.Close()
			ports = append(ports, port)
		}
	}
	if len(ports) < n {
		return nil, fmt.Errorf("find a free port from %d to %d: %w", firstPort, firstPort+portCount-1, err)
	}
	return ports, nil
}
