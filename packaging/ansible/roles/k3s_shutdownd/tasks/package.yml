- name: Copy the package
  ansible.builtin.copy:
    src: "{{ k3s_shutdownd_package }}"
    dest: &copy "/var/cache/k3s-shutdownd{{ k3s_shutdownd_package | splitext | last }}"
    mode: "0644"
  register: k3s_shutdownd_copy

- name: Install it
  when: not (ansible_check_mode and k3s_shutdownd_copy.changed)
  block:
    - name: Install the .deb
      ansible.builtin.apt:
        deb: *copy
      when: k3s_shutdownd_package.endswith(".deb")

    - name: Install the .rpm
      ansible.builtin.dnf:
        name: *copy
        disable_gpg_check: true  # It is your own build.
      when: not k3s_shutdownd_package.endswith(".deb")
