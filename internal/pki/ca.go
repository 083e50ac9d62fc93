package pki

import (
	"context"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"fmt"
	"slices"
	"time"

	vault "github.com/hashicorp/vault/api"

	"github.com/paddock-rl/paddock/internal/pki/keypair"
)

var errNoCA = errors.New("there is no CA at " + Mount + " in Vault: run `paddock bootstrap`")

// Step is what RotateCA has just done, and every Keeper must see before it goes on.
type Step string

// The steps.
const (
	Added    Step = "Added a new CA, which certificates' holders now come to trust"
	Switched Step = "The new CA now signs, and every certificate is being replaced"
)

// RotateCA replaces the CA. No connection fails if settle returns only once every Keeper has made a check.
// A rotation that was cut short harms nothing, and the next one clears it away.
func RotateCA(ctx context.Context, client *vault.Client, settle func(Step) error) error {
	old, err := listIssuers(ctx, client)
	if err != nil {
		return err
	}
	if len(old) == 0 {
		return errNoCA
	}
	id, err := addCA(ctx, client)
	if err != nil {
		return err
	}
	if err := settle(Added); err != nil {
		return err
	}
	if _, err := client.Logical().WriteWithContext(ctx, Mount+"/config/issuers", object{"default": id}); err != nil {
		return fmt.Errorf("make the new CA the one that signs: %w", err)
	}
	if err := settle(Switched); err != nil {
		return err
	}
	for _, id := range old {
		if _, err := client.Logical().DeleteWithContext(ctx, Mount+"/issuer/"+id); err != nil {
			return fmt.Errorf("remove the old CA %s: %w", id, err)
		}
	}
	return nil
}

// addCA makes a CA whose key never leaves Vault. Only the first one signs without being chosen.
func addCA(ctx context.Context, client *vault.Client) (string, error) {
	reply, err := client.Logical().WriteWithContext(ctx, Mount+"/issuers/generate/root/internal", object{
		"common_name": "Paddock CA " + time.Now().UTC().Format(time.RFC3339), "exclude_cn_from_sans": true,
		"key_type": "ec", "key_bits": 256, "ttl": caLifetime.String(), "not_before_duration": "5m",
	})
	if err != nil {
		return "", fmt.Errorf("make a CA in Vault: %w", err)
	}
	return field(reply, "issuer_id"), nil
}

func listIssuers(ctx context.Context, client *vault.Client) ([]string, error) {
	reply, err := client.Logical().ListWithContext(ctx, Mount+"/issuers")
	if denied, ok := errors.AsType[*vault.ResponseError](err); ok && denied.StatusCode == 403 {
		// Anyone may list the CAs of an engine that exists.
		return nil, errNoCA
	} else if err != nil {
		return nil, fmt.Errorf("list the CAs in Vault: %w", err)
	}
	var ids []string
	if reply != nil {
		keys, _ := reply.Data["keys"].([]any)
		for _, key := range keys {
			ids = append(ids, fmt.Sprint(key))
		}
	}
	slices.Sort(ids)
	return ids, nil
}

// readCAs returns every CA of the engine as PEM, and the one that signs.
func readCAs(ctx context.Context, client *vault.Client) (bundle []byte, signer *x509.Certificate, err error) {
	ids, err := listIssuers(ctx, client)
	if err != nil {
		return nil, nil, err
	}
	if len(ids) == 0 {
		return nil, nil, errNoCA
	}
	read := func(id string) (*x509.Certificate, error) {
		reply, err := client.Logical().ReadWithContext(ctx, Mount+"/issuer/"+id+"/json")
		if err != nil {
			return nil, fmt.Errorf("read the CA %s from Vault: %w", id, err)
		}
		block, _ := pem.Decode([]byte(field(reply, "certificate")))
		if block == nil {
			return nil, fmt.Errorf("the CA %s in Vault has no certificate", id)
		}
		return x509.ParseCertificate(block.Bytes)
	}
	for _, id := range ids {
		ca, err := read(id)
		if err != nil {
			return nil, nil, err
		}
		bundle = append(bundle, keypair.Encode(ca.Raw)...)
	}
	signer, err = read("default")
	return bundle, signer, err
}

// field returns a string of a reply, which is nil where Vault has nothing.
func field(reply *vault.Secret, name string) string {
	if reply == nil {
		return ""
	}
	text, _ := reply.Data[name].(string)
	return text
}
